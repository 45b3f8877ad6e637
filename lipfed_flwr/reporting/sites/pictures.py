"""Heat maps, forest plots and the table of findings. They need only what an audit's folder keeps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lipfed_flwr.core.text import is_missing
from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.reporting import words
from lipfed_flwr.reporting.document import Cell, Dot, Plot, Plots, Table
from lipfed_flwr.reporting.words import DIGITS, Names, Summary, figure_text, points

MOST_HEAT_ROWS, _MOST_PANELS, _LARGEST_RATIO = 30, 6, 4
CAUSES = {
    "threshold": "the threshold does not suit the site",
    "separation": "the model tells the cases apart less well, which no threshold mends",
    "case-mix": "the cases differ, and the model's own risks predict the gap",
}


def first_picture(summary: Summary, subgroups: pd.DataFrame, names: Names) -> Table | Plots | None:
    if "pooled_groups" in summary:
        return crowd_forest(summary, names)
    if subgroups["client"].nunique() > MOST_HEAT_ROWS:
        return _ranked(subgroups, names, summary["findings"]) if subgroups["judged"].any() else None
    return heat_map(subgroups, names, summary["findings"]) if subgroups["tpr"].count() else None


def heat_map(subgroups: pd.DataFrame, names: Names, found: Sequence[Summary] = ()) -> Table:
    findings = {(each["client"], each["group"]) for each in found}
    rows: dict[str, list[Cell]] = {}
    for each in subgroups.to_dict("records"):
        cell = Cell("-")
        if not is_missing(tpr := each["tpr"]):
            cell = Cell(
                f"{100 * tpr:.0f}" if each["judged"] else f"({100 * tpr:.0f})",
                f"{100 * each['low']:.0f} to {100 * each['high']:.0f}",
                is_finding=(each["client"], each["group"]) in findings,
                shade=tpr if each["judged"] else None,
            )
        rows.setdefault(each["client"], [Cell(names.site(each["client"]))]).append(cell)
    caption = (
        f"The share of {names.case}s that the model gets right (TPR, %), by site and true label. A "
        "fair model does alike all down a column."
    )
    if findings:
        caption += " A star marks a finding."
    if not subgroups["judged"].all():
        caption += " Brackets mean too small to judge, and a dash means empty or hidden."
    groups = subgroups["group"].unique()
    titles = map(names.group, groups) if names.label_column else groups
    header = [Cell("Site", "with 95% intervals"), *titles]
    return Table(caption, header, list(rows.values()), kind="heat")


def _ranked(subgroups: pd.DataFrame, names: Names, found: Sequence[Summary]) -> Plots:
    """Hundreds of sites fit in one picture if each is a dot."""
    findings = {(each["client"], each["group"]) for each in found}
    by_group = subgroups[subgroups["judged"]].sort_values("tpr").groupby("group")
    widest = by_group["tpr"].agg(np.ptp).nlargest(_MOST_PANELS).index
    plots = []
    for group in widest:
        cells = by_group.get_group(group)
        places = np.linspace(0.02, 0.98, len(cells))
        dots = [
            Dot(x, tpr, kind="finding" if (site, group) in findings else "")
            for x, site, tpr in zip(places, cells["client"], cells["tpr"], strict=True)
        ]
        x, y = {0.02: "1", 0.98: f"{len(cells):,}"}, {0: "0", 0.5: "50%", 1: "100%"}
        median = [0, 1], [cells["tpr"].median()] * 2
        plots.append(Plot(names.group(group), x, y, dashed=median, dots=dots))
    caption = (
        f"Each dot is one site: the share of a group's {names.case}s that the model gets right "
        "there. Orange dots are findings, and the dashed line is the median site."
    )
    if by_group.ngroups > len(widest):
        caption += f" These are the {len(widest)} groups with the widest gaps."
    return Plots(caption, "Sites, from worst to best", "Right", plots, is_large=True)


def crowd_forest(summary: Summary, names: Names) -> Table:
    rows = {
        "The average site": Figure(summary["accuracy"]),
        "The worst tenth of the sites": Figure(summary["worst_tenth_accuracy"]),
        "The same by chance, if all sites were equal": Figure(summary["worst_tenth_by_chance"]),
    }
    for group, figure in summary["pooled_groups"].items():
        rows[f"{names.group(group)}, at all sites"] = Figure(*np.array([*figure.values()], float))
    texts = [Cell(figure_text("tpr", figure)) for figure in rows.values()]
    title, cells = forest_column("Right", "tpr", [*rows.values()], texts, line=summary["accuracy"])
    caption = f"The share of {names.case}s that the model gets right, with 95% intervals."
    return Table.of(caption, {"Who": [*rows], title: cells}, kind="forest", most_in_terminal=20)


def forest_column(
    title: str,
    metric: str,
    figures: Sequence[Figure],
    cells: Sequence[Cell],
    line: float | Sequence[float] = math.nan,
    meaning: str = "",
) -> tuple[Cell, list[Cell]]:
    """Return a column's title and cells, in which each text stands beside its dot and interval."""
    values = np.column_stack([figures, np.broadcast_to(line, len(figures))])
    ticks = ticks_for(values.clip(-_LARGEST_RATIO, _LARGEST_RATIO))
    places = placed(values, ticks).clip(0, 1).tolist()
    scale = f"Drawn from {tick_text(metric, ticks[0])} to {tick_text(metric, ticks[-1])}."
    bars = [replace(cell, bar=tuple(bar)) for cell, bar in zip(cells, places, strict=True)]
    return Cell(title, f"{meaning} {scale}".strip()), bars


def ticks_for(values: Any) -> Floats:
    """Return up to five round numbers that span the values."""
    known = np.extract(np.isfinite(values), values)
    low, high = (known.min(), known.max()) if known.size else (0, 1)
    for step in (0.02, 0.05, 0.1, 0.25, 0.5, 1, 2):
        last = max(math.ceil(high / step - 1e-9), 1)
        if len(steps := np.arange(min(math.floor(low / step + 1e-9), last - 1), last + 1)) <= 5:
            break
    return np.asarray((steps * step).round(6))


def placed(values: Any, ticks: Floats) -> Floats:
    return np.asarray((values - ticks[0]) / (ticks[-1] - ticks[0]))


def tick_text(metric: str, tick: float) -> str:
    return f"{tick:g}" if metric in DIGITS or metric.endswith("discrepancy") else f"{tick:.0%}"


def findings_table(summary: Summary, names: Names) -> Table:
    found = [*summary["findings"], *summary["label_findings"], *summary["group_findings"]]
    found.sort(key=lambda each: -each["gap"])
    turned, rows = words.sites_with_reversed_data(summary), list[list[Any]]()
    for each in found:
        who = names.group(each.get("group") or each["label"])
        cause = "reversed" if each.get("client") in turned else each.get("cause", "")
        rates = f"{each['tpr']:.1%}", f"{each['tpr'] + each['gap']:.1%}"
        gap = "{} ({} to {})".format(*map(points, (each["gap"], *each["gap_interval"])))
        rows.append([_place(each, summary, names), who, cause, *rates, gap])
    caption = "Who is served worse by more than chance, with the largest gap first."
    if summary["group_findings"]:
        caption += " A group-by value is compared with the other values at the same sites."
    causes = {row[2] for row in rows} - {"", "unclear"}
    caption += "".join(
        f" {name.capitalize()}: {CAUSES[name]}." for name in CAUSES if name in causes
    )
    header = ["Where", "Who", "Cause", "Right", "Elsewhere", "Gap in points (95% interval)"]
    for row in [] if causes else [header, *rows]:
        del row[2]
    return Table(caption, header, rows, 3 if causes else 2, most_in_terminal=5)


def _place(found: Summary, summary: Summary, names: Names) -> Cell:
    if "client" not in found:
        return Cell(f"{found['column']} = {found['value']}")
    doubts = words.doubts_about(found["client"], summary)
    return Cell(names.site(found["client"]), doubts and f"Check the data first: {doubts}")
