"""Figures. Colours are Okabe and Ito's, and never the only thing that tells two series apart."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator, PercentFormatter
from matplotlib.transforms import ScaledTranslation

from lipfed_flwr.core.errors import clients_named, listing
from lipfed_flwr.reporting.comparison import BASELINE, Variant, are_crowds, missing_from, titles_for
from lipfed_flwr.reporting.page import DARK_FROM, HEAT_COLOURS
from lipfed_flwr.reporting.words import TITLES, headline_metrics

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_LINES = ("-", "--", ":", "-.")
_MARKERS = "os^DvP*X<>phd"  # 13 against 6 colours, so that pairs do not repeat
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is text
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "figure.constrained_layout.use": True,
}
_DPI, _MAX_TICKS, _MAX_HEAT_PANELS = 150, 60, 30


def rendered(draw: Callable[..., Figure], variants: Sequence[Variant]) -> dict[str, bytes]:
    """Return the figure as a PNG and as a PDF."""
    files = {}
    fonts: Any = {"font.family": _fonts(variants)[0]}
    with matplotlib.rc_context(_STYLE | fonts), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `font_notices` tells that once
        figure = draw(variants)
        if missing := missing_from(variants):
            names = clients_named(shortened(missing), 3)
            figure.suptitle(f"Some runs went on without {names}", size="medium")
        # Left to itself, each file would lay the figure out anew, and draw it twice for that.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine("none")
        matplotlib.rcParams["figure.constrained_layout.use"] = False
        for kind, undated in (("png", {}), ("pdf", {"CreationDate": None})):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=kind, dpi=_DPI, metadata=undated)
            files[kind] = buffer.getvalue()
    return files


def font_notices(variants: Sequence[Variant]) -> list[str]:
    if not (lacking := _fonts(variants)[1]):
        return []
    return [
        f"No installed font has {listing(sorted(lacking))}, so the figures show boxes in some names. "
        "Install a font that has them, such as Noto Sans, and run `lipfed report` on this folder."
    ]


def _fonts(variants: Sequence[Variant]) -> tuple[list[str], set[str]]:
    """Return the installed font families that the names need, and the characters that none has."""
    names = (n for v in variants for n in (*v.first.task.clients, *v.first.task.groups, v.name))
    usual = get_font(findfont(FontProperties()))
    families = [usual.family_name]
    lacking = {c for c in set().union(*names) if not usual.get_char_index(ord(c))}
    for entry in sorted(fontManager.ttflist, key=lambda entry: entry.name) if lacking else ():
        is_plain = entry.style == "normal" and entry.weight == 400
        if is_plain and not entry.name.startswith(("Last Resort", "STIX", "cm")):
            font = get_font(entry.fname)
            if found := {c for c in lacking if font.get_char_index(ord(c))}:
                families.append(entry.name)
                lacking -= found
    return families, lacking


def shortened(names: Sequence[str], most: int = 44) -> list[str]:
    """Cut out the middle of long names, unless that is where they differ."""
    cut = {n: n if len(n) <= most else f"{n[: most // 2 - 1]}…{n[-most // 2 :]}" for n in names}
    for short in [short for short, times in Counter(cut.values()).items() if times > 1]:
        alike = [name for name in cut if cut[name] == short]
        both_ways = alike, [name[::-1] for name in alike]
        start, end = (max(len(commonprefix(each)) - 4, 0) for each in both_ways)  # noqa: RUF071, no paths
        cut |= {name: f"{name[:6]}…{name[start : len(name) - end]}…" for name in alike}
    return [cut[name] for name in names]


def _titles(variants: Sequence[Variant], most: int = 44) -> list[str]:
    return shortened([variant.name for variant in variants], most)


def _style(variants: Sequence[Variant], index: int) -> dict[str, Any]:
    colour = "black" if variants[index].method == BASELINE else _COLOURS[index % len(_COLOURS)]
    line = _LINES[index // len(_COLOURS) % len(_LINES)]
    return {"color": colour, "linestyle": line, "marker": _MARKERS[index % len(_MARKERS)]}


def _one_row_per_variant(variants: Sequence[Variant], panels: int) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure((9, 1.2 + 0.3 * len(variants)))
    axes = figure.subplots(1, panels, sharey=True)
    axes[0].set_yticks(range(len(variants)), _titles(variants))
    axes[0].set_ylim(len(variants) - 0.4, -0.6)
    for ax in axes:
        ax.grid(axis="x", alpha=0.3)
    return figure, axes


def _error(variant: Variant, metric: str) -> tuple[float, float]:
    estimate = variant.estimate(metric)
    return estimate.mean, float(np.nan_to_num(estimate.high - estimate.mean))


def _metric_panel(ax: Axes, metric: str) -> None:
    ax.set(title=TITLES[metric], ylim=np.clip(ax.get_ylim(), -0.01, 1.01))
    ax.grid(alpha=0.3)
    if not metric.endswith("discrepancy"):
        ax.yaxis.set_major_formatter(PercentFormatter(1))


def _legend(figure: Figure, variants: Sequence[Variant]) -> None:
    handles = figure.axes[0].get_legend_handles_labels()[0]
    figure.legend(handles, _titles(variants), loc="outside right upper", handlelength=3)
    figure.set_figheight(max(figure.get_figheight(), 0.3 + 0.2 * len(variants)))


def discrepancy(variants: Sequence[Variant]) -> Figure:
    figure, axes = _one_row_per_variant(variants, 2)
    for ax, kind in zip(axes, ("group_gaps", "client_gaps"), strict=True):
        gaps = (
            np.concatenate([getattr(r.counts, kind) for r in v.runs.values()]) for v in variants
        )
        ax.boxplot(
            [values[~np.isnan(values)] for values in gaps],
            positions=range(len(variants)),
            orientation="horizontal",
            widths=0.6,
            manage_ticks=False,
            patch_artist=True,
            boxprops={"facecolor": "#cfe5f3"},
            medianprops={"color": "black", "linewidth": 2},
            flierprops={"markersize": 3},
        )
        ax.set_xlim(left=0)
    floors = [variant.estimate("sampling_floor").mean for variant in variants]
    axes[0].plot(floors, range(len(variants)), "D", color=_COLOURS[1], ms=4, label="sampling floor")
    axes[0].set_xlabel("Subgroup discrepancy: each group's gap between clients")
    axes[1].set_xlabel("Group discrepancy: each client's gap between groups")
    figure.legend(loc="outside upper left")
    return figure


def accuracy(variants: Sequence[Variant]) -> Figure:
    figure, axes = _one_row_per_variant(variants, 3)
    usual = ["accuracy", "worst_client_accuracy", "worst_subgroup_tpr"]
    metrics = headline_metrics(is_crowd=True) if are_crowds(variants) else usual
    for ax, metric in zip(axes, metrics, strict=True):
        for row, variant in enumerate(variants):
            mean, reach = _error(variant, metric)
            ax.errorbar(mean, row, xerr=reach, fmt="o", color=_COLOURS[0], capsize=3)
            seeds = variant.values[metric]
            ax.plot(seeds, [row] * len(seeds), "|", color="black", ms=6, zorder=3)
        low, high = ax.get_xlim()
        ax.set(xlabel=TITLES[metric], xlim=(max(low, -0.01), min(high, 1.01)))
        ax.xaxis.set(major_formatter=PercentFormatter(1), major_locator=MaxNLocator(4))
    return figure


def trade_off(variants: Sequence[Variant]) -> Figure:
    figure = Figure((9, 4.2))
    ax = figure.subplots()
    for index, variant in enumerate(variants):
        x, x_reach = _error(variant, "subgroup_discrepancy")
        y, y_reach = _error(variant, "group_discrepancy")
        style: dict[str, Any] = _style(variants, index) | {"linestyle": "none"}
        ax.errorbar(x, y, y_reach, x_reach, fmt="none", ecolor=style["color"], alpha=0.35)
        ax.plot(x, y, ms=8, label=str(index), **style)
    ax.set(xlabel="Subgroup discrepancy", ylabel="Group discrepancy")
    ax.set(xlim=np.clip(ax.get_xlim(), -0.01, 1.01), ylim=np.clip(ax.get_ylim(), -0.01, 1.01))
    _legend(figure, variants)
    return figure


def convergence(variants: Sequence[Variant]) -> Figure:
    figure = Figure((10, 3.2))
    rounds = [pd.concat([run.rounds for run in variant.runs.values()]) for variant in variants]
    metrics = headline_metrics(all("accuracy_spread" in each for each in rounds))
    means = [each.dropna(subset="accuracy").groupby("round")[metrics].mean() for each in rounds]
    for ax, metric in zip(figure.subplots(1, 3), metrics, strict=True):
        for index, mean in enumerate(means):
            style = _style(variants, index) | {"ms": 3.5, "markevery": max(1, len(mean) // 8)}
            ax.plot(mean[metric], label=str(index), linewidth=1.3, **style)
        ax.set(xlabel="Round", ylim=(0, None))
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        _metric_panel(ax, metric)
    if len(variants) > 1:
        _legend(figure, variants)
    return figure


def against_varied(variants: Sequence[Variant]) -> Figure:
    """Draw a row of panels for each varied setting, with a line for each method and other value."""
    rows = {setting: _lines_along(setting, variants) for v in variants for setting in v.varied}
    methods, metrics = [variant.method for variant in variants], titles_for(variants)
    heights = [2.5 + 0.2 * math.ceil(len(lines) / 3) for lines in rows.values()]
    figure = Figure((11, sum(heights)))
    parts = figure.subfigures(len(rows), squeeze=False, height_ratios=heights).ravel()
    for part, (setting, lines) in zip(parts, rows.items(), strict=True):
        values = list(dict.fromkeys(v.varied[setting] for v in variants if setting in v.varied))
        for ax, metric in zip(part.subplots(1, len(metrics)), metrics, strict=True):
            places = _value_axis(ax, values)
            for index, line in enumerate(lines.values()):
                points = sorted((places[v.varied[setting]], *_error(v, metric)) for v in line)
                x, y, reach = np.array(points).T
                style = _style(variants, methods.index(line[0].method))
                style |= {"marker": _MARKERS[index % len(_MARKERS)], "linestyle": "-", "ms": 4}
                shown = slice(None)
                if setting in line[0].ignored:  # one result, so one point
                    shown = slice(1)
                    style |= {"linestyle": "--", "markevery": shown}
                # Lines are set a little apart, so that equal results do not hide each other.
                inches = 0.2 * (index - (len(lines) - 1) / 2) / max(len(lines), 5)
                apart = ax.transData + ScaledTranslation(inches, 0, figure.dpi_scale_trans)
                bars = ax.errorbar(x[shown], y[shown], reach[shown], fmt="none", alpha=0.35)
                bars[2][0].set(color=style["color"], transform=apart)
                ax.plot(x, y, label=str(index), linewidth=1.3, **style)[0].set_transform(apart)
            ax.margins(x=0.1)
            ax.set_xlabel(setting)
            _metric_panel(ax, metric)
        handles, names = ax.get_legend_handles_labels()[0], shortened(list(lines), 56)
        part.legend(handles, names, loc="outside lower center", ncols=3, handlelength=3)
    return figure


def _lines_along(setting: str, variants: Sequence[Variant]) -> dict[str, list[Variant]]:
    lines: dict[str, dict[str, Variant]] = {}
    for variant in (variant for variant in variants if setting in variant.varied):
        lines.setdefault(variant.name_without(setting), {})[variant.varied[setting]] = variant
    return {name: list(line.values()) for name, line in lines.items()}


def _value_axis(ax: Axes, values: list[str]) -> dict[str, float]:
    """Return each value's place: on a scale if all are numbers, and else in the order given."""
    try:
        places = [float(value) for value in values]
    except ValueError:
        places = list(range(len(values)))
    if 0 < 10 * min(places) <= max(places):
        ax.set_xscale("log")
        ax.minorticks_off()
    if len(labels := shortened(values, 16)) <= 12:
        ax.set_xticks(places, labels, rotation=45 if sum(map(len, labels)) > 16 else 0)
    return dict(zip(values, places, strict=True))


def heat_map(variants: Sequence[Variant]) -> Figure:
    variants = variants[:_MAX_HEAT_PANELS]
    tasks = [variant.first.task for variant in variants]
    groups = min(max(len(task.groups) for task in tasks), _MAX_TICKS)
    clients = min(max(len(task.clients) for task in tasks), _MAX_TICKS)
    label, name = (max(map(len, shortened(n, 24))) for n in (tasks[0].groups, tasks[0].clients))
    width = max(2.2, 0.5 + 0.07 * name + 0.25 * groups)
    height = max(1.6, 0.8 + 0.07 * label + (0.22 if clients <= 20 else 0.14) * clients)
    columns = min(len(variants), max(1, int(10.5 / width)))
    rows = math.ceil(len(variants) / columns)
    figure = Figure((columns * width + 0.9, rows * height))
    axes = figure.subplots(rows, columns, squeeze=False).ravel()
    images = [*map(_heat_panel, axes, variants, _titles(variants, 36))]
    for ax in axes[len(variants) :]:
        ax.set_axis_off()
    figure.colorbar(images[0], ax=axes[:columns], label="TPR", format=PercentFormatter(1))
    return figure


def _heat_panel(ax: Axes, variant: Variant, title: str) -> Any:
    cells = variant.subgroups.assign(tpr=lambda table: table["tpr"].where(table["judged"]))
    clients, groups = (list(dict.fromkeys(cells[name])) for name in ("client", "group"))
    tpr = cells.pivot(index="client", columns="group", values="tpr").loc[clients, groups].to_numpy()
    colours = LinearSegmentedColormap.from_list("tpr", np.array(HEAT_COLOURS) / 255)
    image = ax.imshow(tpr, colours.with_extremes(bad="#bbb"), vmin=0, vmax=1, aspect="auto")
    for axis, names in ((ax.xaxis, groups), (ax.yaxis, clients)):
        step = math.ceil(len(names) / _MAX_TICKS)
        axis.set_ticks(range(0, len(names), step), shortened(names, 24)[::step], size=7.5)
    ax.tick_params(length=0)
    ax.tick_params(axis="x", labelrotation=90 if max(map(len, groups)) > 3 else 0)
    ax.set(title=title, xlabel="Group", ylabel="Client")
    ax.spines[:].set_visible(False)
    if tpr.size <= 200:
        for k, g in np.argwhere(~np.isnan(tpr)):
            colour = "white" if tpr[k, g] > DARK_FROM else "black"
            text = f"{100 * tpr[k, g]:.0f}"
            ax.text(g, k, text, ha="center", va="center", size=7, color=colour, in_layout=False)
    return image


# By their files' names: what draws each, and its caption. Accuracy comes before any discrepancy.
CHARTS = {
    "accuracy": (accuracy, "The mean over seeds with its 95% interval. Each tick is one seed."),
    "discrepancy": (
        discrepancy,
        "Each box holds the gaps of all groups (left) or clients (right), from all seeds. Further "
        "left is fairer.",
    ),
    "trade-off": (trade_off, "Means over seeds, with 95% intervals. The lower left is fairer."),
    "varied": (
        against_varied,
        "Means over seeds, with 95% intervals. A level dashed line is a method that ignores the "
        "setting, and was trained once.",
    ),
    "convergence": (convergence, "The global model after each round, as a mean over any seeds."),
    "heat-map": (heat_map, "Each subgroup's mean TPR over seeds. Grey is empty or too small."),
}
