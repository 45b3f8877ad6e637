"""The marks in forest plots, curves and heat maps. The templates draw them.

Names stay text in the page, so they are never cut short and use the reader's own fonts.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lipfed_flwr.core.text import is_missing, percent
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.curves import calibration, net_benefits, share_from
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.metrics.performance import ALL, largest_effect
from lipfed_flwr.reporting.sites.crowd import TITLES, plotted
from lipfed_flwr.reporting.sites.terms import DIGITS, Terms, figure_text

_MAX_SITE_ROWS, _MAX_SITE_CURVES, _MAX_CATEGORY_CURVES, _LARGEST_RATIO = 100, 24, 12, 4
# From pale (served badly) to dark blue (served well): one hue, so it suits any colour vision.
HEAT_COLOURS = ((255, 250, 235), (8, 62, 128))
DARK_FROM, MAX_HEAT_PANELS = 0.62, 30
# Each metric's title and meaning, in the order of the plots.
_METRICS = {
    "sensitivity": ("Sensitivity", "Of the {yes}, the share that the model detects."),
    "specificity": ("Specificity", "Of the {no}, the share that the model rightly clears."),
    "auc": ("AUC", "How well the scores tell the cases apart, at any threshold. 0.5 is guessing."),
    "observed_over_expected": (
        "Observed over expected",
        "The {yes}, over the number that the scores predict. Above 1, the scores are too low.",
    ),
    "calibration_slope": (
        "Calibration slope",
        "1 is right. Below 1, high risks are too high and low ones too low.",
    ),
    "calibration_intercept": (
        "Calibration intercept",
        "What has to be added to every risk's log-odds. 0 is right, and above 0 the risks are too low.",
    ),
    "ppv": (
        "Positive predictive value",
        "Of the cases that the model flags, the share that it is right about. It is higher where "
        "{yes} are more common.",
    ),
    "npv": (
        "Negative predictive value",
        "Of the cases that the model clears, the share that it is right about.",
    ),
    "balanced_accuracy": (
        "Balanced accuracy",
        "The share it gets right, as a mean over the labels.",
    ),
    "accuracy": ("Accuracy", "The share it gets right. It depends on how common each label is."),
}
_WITHOUT_A_POSITIVE = {
    "sensitivity": ("Right, of the {yes}", "The share of them that the model gets right."),
    "specificity": ("Right, of the {no}", "The share of them that the model gets right."),
    "ppv": ("Right, of those called {label}", "It is higher where {yes} are more common."),
    "npv": ("Right, of those called {other}", "It is higher where {no} are more common."),
}


@dataclass(frozen=True)
class Part:
    """One row of a forest plot, and one panel of curves."""

    name: str
    kind: str
    figures: dict[str, Figure]
    flagged: set[str]
    """The metrics in which it has a finding."""
    evidence: Evidence
    clients: Any = None
    strata: Any = None


def parts_of(analysis: Analysis, terms: Terms) -> list[Part]:
    """Of very many sites, keep those with a finding and then the least accurate. Of a crowd's small
    sites, only those with a finding."""
    findings, masks = analysis.findings, analysis.layout.categories()
    parts = [Part("All sites", "pooled", analysis.pooled, set(), analysis.overall, ALL, ALL)]
    with_findings = [found.client for found in findings.at_clients if found.client is not None]
    worst_first = analysis.evidence.counts.client_accuracy.argsort().tolist()
    if analysis.crowd:
        worst_first = [k for k in worst_first if not analysis.crowd.are_small[k]]
    for k in sorted([*dict.fromkeys(with_findings + worst_first)][:_MAX_SITE_ROWS]):
        flagged = {terms.key(found.label) for found in findings.at_clients if found.client == k}
        place = analysis.evidence, slice(k, k + 1), ALL
        parts.append(Part(terms.site(k), "site", analysis.by_client[k], flagged, *place))
    for name, figures in analysis.by_category.items():
        flagged = {terms.key(f.label) for f in findings.in_categories if f.category == name}
        parts.append(
            Part(" = ".join(name), "category", figures, flagged, analysis.overall, ALL, masks[name])
        )
    return parts


def forest_plots(parts: list[Part], terms: Terms) -> list[dict[str, Any]]:
    """Return a plot for each metric that has any figure. Places are per cent of its width."""
    yes = terms.layout.positive
    words = {"yes": terms.cases(yes), "no": terms.cases(1 - yes), "label": terms.label(yes)}
    words["other"] = terms.label(1 - yes)
    titles = _METRICS | (_WITHOUT_A_POSITIVE if terms.is_positive_doubtful else {})
    plots = []
    for metric, (title, meaning) in titles.items():
        figures = np.array([part.figures.get(metric, Figure()) for part in parts])
        if np.isnan(figures).all():
            continue
        ends = np.clip([np.nanmin(figures), np.nanmax(figures)], -_LARGEST_RATIO, _LARGEST_RATIO)
        ticks = _ticks(*ends)
        places = _placed(figures, ticks)
        marks = [
            {"text": figure_text(metric, Figure(*figure)), "flagged": metric in part.flagged}
            | {"place": None if math.isnan(figure[0]) else Figure(*place)}
            for part, figure, place in zip(parts, figures, places, strict=True)
        ]
        labels = [f"{t:g}" if metric in DIGITS else f"{100 * t:g}%" for t in ticks]
        plots.append(
            {"title": title.format(**words), "meaning": meaning.format(**words), "marks": marks}
            | {"ticks": list(zip(_placed(ticks, ticks), labels, strict=True)), "line": places[0, 0]}
        )
    return plots


def _ticks(low: float, high: float) -> Any:
    step = next(s for s in (0.02, 0.05, 0.1, 0.25, 0.5, 1, 2) if _steps(low, high, s).size <= 5)
    return (_steps(low, high, step) * step).round(6)


def _steps(low: float, high: float, step: float) -> Any:
    last = max(math.ceil(high / step - 1e-9), 1)
    return np.arange(min(math.floor(low / step + 1e-9), last - 1), last + 1)


def _placed(values: Any, ticks: Any) -> Any:
    return (8 + 84 * ((values - ticks[0]) / (ticks[-1] - ticks[0])).clip(-0.08, 1.08)).round(1)


def curves(analysis: Analysis, parts: list[Part]) -> dict[str, Any] | None:
    """Return ROC, calibration and decision curves in a square of 100, with y pointing down."""
    if analysis.overall.bins is None:
        return None
    sites = sorted((part for part in parts if part.kind == "site"), key=lambda p: not p.flagged)
    categories = [part for part in parts if part.kind == "category"]
    shown = [parts[0], *sites[:_MAX_SITE_CURVES], *categories[:_MAX_CATEGORY_CURVES]]
    panels = [_panel(part) for part in shown]
    highest = max((max(x, y.value) for p in panels for x, y in p["bands"]), default=1)
    top = next(limit for limit in (0.02, 0.05, 0.1, 0.2, 0.5, 1) if highest <= limit)
    for panel in panels:
        bands = np.array([[x, *y] for x, y in panel["bands"]]).reshape(-1, 4) / top
        panel["calibration"] = _line(bands[:, 0], bands[:, 1])
        panel["bands"] = [(100 * x, *(100 - 100 * np.minimum(y, 1))) for x, *y in bands.round(3)]
    left_out = (
        1 + len(sites if analysis.crowd else analysis.by_client) + len(categories) - len(shown)
    )
    decisions = [_decision(part, top) for part in shown if _has_risks(part)]
    return {"panels": panels, "decisions": decisions, "top": f"{top:.0%}", "left_out": left_out}


def _has_risks(part: Part) -> bool:
    return part.figures.get("observed_over_expected", Figure()).value > 0


def _decision(part: Part, top: float) -> dict[str, Any]:
    """The net benefit runs from a quarter of its largest possible value below 0, up to that value."""
    bins, edges = part.evidence.whole_bins, part.evidence.tally.edges
    assert bins is not None and edges is not None
    rows, yes = (
        bins[part.clients][:, :, part.strata].sum(axis=(0, 2)),
        part.evidence.layout.positive,
    )
    thresholds = np.linspace(0, top, 51)[:-1]
    model, everyone = net_benefits(rows[yes], rows[1 - yes], edges, thresholds)
    lines = [
        _line(thresholds / top, (0.2 + 0.8 * y / everyone[0]).clip(0)) for y in (model, everyone)
    ]
    marks = {"x": ["0", f"{top:.0%}"], "y": [(80, "0"), (0, f"{everyone[0]:.2f}")]}
    return {"name": part.name, "flagged": bool(part.flagged), "lines": lines} | marks


def convergence(rounds: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a run's panels, like those of `_decision`. One scored round gives none."""
    panels = []
    for metric in plotted("accuracy_spread" in rounds):
        numbers, values = rounds[["round", metric]].dropna().to_numpy(float).T
        if len(numbers) > 1:
            ticks = _ticks(values.min(), values.max())
            heights = [(each - ticks[0]) / np.ptp(ticks) for each in (values, ticks)]
            form = "g" if metric.endswith("discrepancy") else ".0%"
            y = [(100 - 100 * at, f"{t:{form}}") for at, t in zip(heights[1], ticks, strict=True)]
            line = _line((numbers - numbers[0]) / np.ptp(numbers), heights[0])
            marks = {"x": numbers[[0, -1]].astype(int).tolist(), "y": y}
            panels.append({"name": TITLES[metric], "flagged": False, "lines": [line]} | marks)
    return panels


def _panel(part: Part) -> dict[str, Any]:
    evidence, layout = part.evidence, part.evidence.layout
    assert evidence.bins is not None and evidence.tally.edges is not None
    labels = [layout.positive] if layout.is_binary else ALL
    chosen = [bins[part.clients][:, labels][:, :, part.strata] for bins in evidence.bins]
    own, rivals = (bins.sum(axis=(0, 2)) for bins in chosen)
    false_alarms = np.linspace(0, 1, 101)
    each = [
        np.interp(false_alarms, share_from(theirs)[::-1], share_from(ours)[::-1])
        for ours, theirs in zip(own, rivals, strict=True)
        if ours.any() and theirs.any()
    ]
    is_whole = evidence.whole[part.clients][:, part.strata]
    positives, negatives = (np.einsum("klab,ka->b", bins, is_whole) for bins in chosen)
    effect = largest_effect(evidence, part.clients)
    panel = {"name": part.name, "flagged": bool(part.flagged), "roc": "", "point": None}
    if each:
        panel["roc"] = "0,100 " + _line(false_alarms, np.mean(each, axis=0))
        if layout.is_binary:
            figures = part.figures["specificity"].value, part.figures["sensitivity"].value
            panel["point"] = [round(100 - 100 * figure, 1) for figure in figures]
    least = math.ceil(evidence.fewest * effect)
    return panel | {"bands": calibration(positives, negatives, evidence.tally.edges, effect, least)}


def _line(xs: Any, ys: Any) -> str:
    return " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in zip(xs, ys, strict=True))


def heat_map(subgroups: pd.DataFrame, terms: Terms) -> dict[str, Any]:
    """Lay out a table of subgroups as coloured cells, with clients as rows."""
    judged = subgroups.loc[subgroups["judged"], "tpr"]
    rows, lowest, layout = defaultdict(list), judged.min(), terms.layout
    sites = {name: terms.site(client) for client, name in enumerate(layout.clients)}
    for cell in subgroups.to_dict("records"):
        tpr, is_judged = cell["tpr"], cell["judged"]
        interval = f"{100 * cell['low']:.0f} to {100 * cell['high']:.0f}"
        cases = "" if is_missing(cell["count"]) else f" of {cell['count']:.0f} cases"
        rows[sites.get(cell["client"], cell["client"])].append(
            {
                "text": "-" if is_missing(tpr) else f"{100 * tpr:.0f}",
                "interval": "" if is_missing(cell["low"]) else interval,
                "hover": percent(tpr) + cases,
                "style": _heat_style(tpr) if is_judged else "",
                "kind": "small" if not is_judged else "worst" if tpr == lowest else "",
            }
        )
    names = {name: terms.group(group) for group, name in enumerate(layout.groups)}
    groups = [names.get(name, name) for name in dict.fromkeys(subgroups["group"])]
    return {"groups": groups, "rows": dict(rows), "has_small": len(judged) < len(subgroups)}


def _heat_style(tpr: float) -> str:
    channels = (round(low + tpr * (high - low)) for low, high in zip(*HEAT_COLOURS, strict=True))
    background = "".join(f"{channel:02x}" for channel in channels)
    return f"background:#{background};color:{'#fff' if tpr > DARK_FROM else '#000'}"
