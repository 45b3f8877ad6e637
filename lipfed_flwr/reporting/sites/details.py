"""What the report on one model folds away: every figure of every site, curves and definitions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lipfed_flwr.core.text import METRIC_TITLES, MISSING, metric_text, percent
from lipfed_flwr.metrics.curves import calibration, net_benefits, share_from
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.metrics.performance import ALL, largest_effect
from lipfed_flwr.reporting.document import Cell, Dot, Plot, Plots, Sections, Table
from lipfed_flwr.reporting.sites.pictures import (
    MOST_HEAT_ROWS,
    findings_by_name,
    forest_column,
    heat_map,
)
from lipfed_flwr.reporting.sites.subject import Subject
from lipfed_flwr.reporting.words import figure_text, joined

_MOST_SITE_ROWS, _MOST_SITE_CURVES, _MOST_CATEGORY_CURVES = 100, 24, 12
_SHARES = {0.0: "0", 1.0: "100%"}
# Each metric's title and meaning, in the order of the plots.
_METRICS = {
    "sensitivity": ("Sensitivity", "Of the {yes}, the share that the model detects."),
    "specificity": ("Specificity", "Of the {no}, the share that the model rightly clears."),
    "auc": ("AUC", "How well the scores tell the cases apart, at any threshold. 0.5 is guessing."),
    "observed_over_expected": (
        "Observed over expected",
        "Above 1, there are more {yes} than predicted.",
    ),
    "calibration_slope": ("Calibration slope", "1 is right. Below 1, the risks are too extreme."),
    "calibration_intercept": (
        "Calibration intercept",
        "0 is right. Above 0, the risks are too low.",
    ),
    "ppv": ("Positive predictive value", "Of those called {label}, the share that really are."),
    "npv": ("Negative predictive value", "Of those called {other}, the share that really are."),
    "selection_rate": ("Selection rate", "The share of all cases that are called {label}."),
    "balanced_accuracy": (
        "Balanced accuracy",
        "The share it gets right, as a mean over the labels.",
    ),
    "accuracy": ("Accuracy", "The share it gets right. It depends on how common each label is."),
    "expected_auc": ("Expected AUC", "The AUC if the risks came true. Alike cases make it lower."),
    "brier": ("Brier score", "The mean squared error of the risks. 0 is perfect."),
    "net_benefit": (
        "Net benefit",
        "Right alarms per case, less false ones weighed at a risk of {risk}.",
    ),
}
_WITHOUT_A_POSITIVE = {
    "sensitivity": ("Right, of the {yes}", ""),
    "specificity": ("Right, of the {no}", ""),
    "ppv": ("Right, of those called {label}", ""),
    "npv": ("Right, of those called {other}", ""),
}
DEFINITIONS = (
    "The subgroup discrepancy takes each group's gap between its best and its worst site, and then "
    "the median over groups. A group is one label, unless group-by divides it. The group discrepancy "
    "takes each site's gap between its best and its worst group, and then the median over sites. The "
    "sampling floor is the subgroup discrepancy that a perfectly fair model would show on this many "
    "cases. A model that always gives the same answer has no subgroup discrepancy, so read it beside "
    "the worst subgroup and the accuracy, which counts every site alike. A client is a site."
)
CROWD_DEFINITIONS = (
    "The spread beyond chance is the standard deviation of the sites' true accuracies: what is left "
    "once the luck of their few cases is taken out. Sites with another mix of labels can differ in it "
    "too. The worst tenth is the mean of the lowest measured accuracies, so it is low even for equal "
    "sites. The worst group pools each group over the sites. The accuracy counts every site alike."
)


class _Part(NamedTuple):
    """All sites, one site or one `group-by` value: a row of a forest plot, and a panel of curves."""

    name: Cell
    figures: dict[str, Figure]
    findings: set[str]
    """The metrics in which it has one."""
    evidence: Evidence
    clients: Any = ALL
    strata: Any = ALL


def details(subject: Subject, subgroups: pd.DataFrame) -> Sections:
    analysis, layout = subject.analysis, subject.layout
    every = _Part(Cell("All sites"), analysis.pooled, set(), analysis.overall)
    sites, categories = _sites(subject), _categories(subject)
    yield "The causes of the findings", [_causes(subject), _moved_thresholds(subject)]
    if analysis.crowd:
        subgroups = subgroups[
            subgroups["client"].isin([layout.clients[p.clients[0]] for p in sites])
        ]
    if analysis.crowd or len(layout.clients) > MOST_HEAT_ROWS:
        yield (
            "Every subgroup",
            [heat_map(subgroups, subject.names, findings_by_name(subject.summary))],
        )
    introduction = (
        "A dot is the measured value, and its bar is the 95% interval: where the true value plausibly "
        "lies. The dashed line is the value over all sites, and a star marks a finding."
    )
    if left_out := len(layout.clients) - len(sites):
        introduction += f" {left_out:,} small or accurate sites without one are only in sites.csv."
    parts = [every, *sorted(sites, key=lambda part: part.clients), *categories]
    yield "Each site against all sites", [introduction, *_forests(subject, parts, [*_METRICS])]
    yield "What to expect at a new site", [_new_site(subject.summary)]
    if analysis.overall.bins is not None:
        yield from _curves(
            subject, [every, *sites[:_MOST_SITE_CURVES], *categories[:_MOST_CATEGORY_CURVES]]
        )
    yield "How to read this", [*_definitions(subject)]


def sites_table(subject: Subject, metrics: list[str]) -> Table | None:
    sites = sorted(_sites(subject), key=lambda part: part.clients)
    return next(_forests(subject, sites, metrics), None) if sites else None


def _part(subject: Subject, name: str, labels: list[int], *rest: Any) -> _Part:
    """`labels` are those in which it has a finding."""
    figures, *where = rest
    metrics = {"sensitivity" if y == subject.layout.positive else "specificity" for y in labels}
    return _Part(Cell(name, is_finding=bool(labels)), figures, metrics, *where)


def _sites(subject: Subject) -> list[_Part]:
    """Those with a finding come first, and then the least accurate, unless they are a crowd's."""
    analysis, found = subject.analysis, subject.analysis.findings.at_clients
    worst_first = analysis.evidence.counts.client_accuracy.argsort().tolist()
    if analysis.crowd:
        worst_first = [k for k in worst_first if not analysis.crowd.are_small[k]]
    parts = []
    for k in [*dict.fromkeys([each.client for each in found] + worst_first)][:_MOST_SITE_ROWS]:
        labels = [each.label for each in found if each.client == k]
        parts.append(
            _part(subject, subject.site(k), labels, analysis.by_client[k], analysis.evidence, [k])
        )
    return parts


def _categories(subject: Subject) -> list[_Part]:
    analysis, parts = subject.analysis, []
    for name, strata in subject.layout.categories().items():
        labels = [each.label for each in analysis.findings.in_categories if each.category == name]
        figures = analysis.by_category[name]
        parts.append(
            _part(subject, " = ".join(name), labels, figures, analysis.overall, ALL, strata)
        )
    return parts


def _forests(subject: Subject, parts: list[_Part], metrics: list[str]) -> Iterator[Table]:
    """Yield the metrics that have any figure, three to a table."""
    yes, columns = subject.layout.positive, []
    words = {"yes": subject.cases(yes), "no": subject.cases(1 - yes), "label": subject.label(yes)}
    words |= {"other": subject.label(1 - yes), "risk": f"{subject.analysis.threshold_used:.3g}"}
    titles = _METRICS | (_WITHOUT_A_POSITIVE if subject.is_positive_doubtful else {})
    for metric in metrics:
        figures = [part.figures.get(metric, Figure()) for part in parts]
        if not np.isnan(figures).all():
            title, meaning = (text.format(**words) for text in titles[metric])
            texts = [
                Cell(figure_text(metric, figure), is_finding=metric in part.findings)
                for part, figure in zip(parts, figures, strict=True)
            ]
            line = subject.analysis.pooled[metric].value
            columns.append(forest_column(title, metric, figures, texts, line, meaning))
    for start in range(0, len(columns), 3):
        names = {"Site": [part.name for part in parts]}
        yield Table.of(
            "", names | dict(columns[start : start + 3]), kind="forest", most_in_terminal=20
        )


def _causes(subject: Subject) -> Table:
    rows = []
    for found, why in subject.analysis.causes.items():
        if not math.isnan(why.auc) and found.client not in subject.reversed:
            aucs = f"{why.auc:.2f}", f"{why.auc_elsewhere:.2f}"
            rates = percent(found.rate), percent(why.expected_rate)
            rows.append([subject.compared(found), why.name, *aucs, *rates])
    header = ["Who", "Cause", "AUC here", "AUC elsewhere", "Right", "Right by its own risks"]
    caption = (
        "Where the site's own risks predict the gap, its cases may explain it. Look at its calibration "
        f"before you change anything. {MISSING} means that they do not, or that a fault was found."
    )
    return Table(caption, header, rows, name_columns=2)


def _moved_thresholds(subject: Subject) -> Table:
    rows = []
    for client, moved in subject.analysis.moved_thresholds.items():
        for y in () if client in subject.reversed else (0, 1):
            rates = percent(moved.before[y]), figure_text("tpr", moved.after[y])
            names = subject.site(client), subject.label(y), subject.score(moved.threshold, 3)
            rows.append([*names, *rates, percent(moved.elsewhere[y])])
    header = ["Site", "Who", "Threshold", "Right as it is", "Right at that threshold", "Elsewhere"]
    caption = (
        "What another threshold for the whole site would give, measured on other cases than it was "
        "chosen on. It trades one kind of error for the other, and changes no score."
    )
    return Table(caption, header, rows, name_columns=2)


def _new_site(summary: Mapping[str, Any]) -> Table:
    rows = []
    for metric, each in summary.get("new_site", {}).items():
        typical = figure_text(metric, Figure(each["value"], each["low"], each["high"]))
        rows.append(
            [_METRICS[metric][0], typical, new_site_range(each), f"{each['i_squared']:.0%}"]
        )
    caption = (
        "A random-effects summary. Of other sites like these, 19 in 20 would have a true value within "
        "the range. It is rough with fewer than ten sites. I² is the share of the differences between "
        "sites that is not chance."
    )
    if summary.get("kind") != "audit" and "held_out" not in summary:
        caption += " These sites trained the model, which flatters it. hold-out-sites avoids that."
    return Table(
        caption, ["Figure", "Typical site (95% interval)", "Range at a new site", "I²"], rows
    )


def new_site_range(figures: Mapping[str, float]) -> str:
    return f"{figures['new_site_low']:z.2f} to {figures['new_site_high']:z.2f}"


def _curves(subject: Subject, parts: Sequence[_Part]) -> Sections:
    lines, spots = [*map(_roc, parts)], [*map(_working_point, parts)]
    rings = [dot._replace(kind="ring") for dot in spots[0]]
    plots = [
        Plot(part.name, _SHARES, _SHARES, line, lines[0], dots + rings)
        for part, line, dots in zip(parts, lines, spots, strict=True)
        if line
    ]
    caption = (
        "Each curve shows what every possible threshold would give. Nearer the top left is better, "
        "and the dashed curve is all sites together. "
    ) + (
        "The dot is where the model works now, and the ring is that for all sites. A dot that has slid "
        "along the same curve is a matter of the threshold, and a lower curve is poorer separation."
        if subject.layout.is_binary
        else "It is the mean over the labels, each against the rest."
    )
    yield "ROC curves", [Plots(caption, "False alarms", "Detected", plots)]
    if not subject.layout.scale.gives_probabilities:
        return

    bands = [(part, each) for part in parts if len(each := _bands(part))]
    highest = max((each[:, :2].max() for _, each in bands), default=1)
    top = next(limit for limit in (0.02, 0.05, 0.1, 0.2, 0.5, 1) if highest <= limit)
    axis, plots = {0.0: "0", 1.0: f"{top:.0%}"}, []
    for part, each in bands:
        places = (each / top).clip(max=1)
        dots = [Dot(*band) for band in places]
        plots.append(Plot(part.name, axis, axis, places.T[:2], [[0, 1], [0, 1]], dots))
    caption = (
        "Cases are sorted into bands by their score. On the diagonal, the predicted share is the "
        "observed one. Above it the model predicts too little, and below it too much."
    )
    yield (
        "Calibration: do the probabilities come true?",
        [Plots(caption, "Predicted", "Observed", plots)],
    )

    with_risks = (p for p in parts if p.figures.get("observed_over_expected", Figure()).value > 0)
    plots = [_decision_curve(part, top) for part in with_risks]
    caption = (
        "The threshold is the risk at which you would act. The model is of use where its curve lies "
        "above both the dashed line, which acts on everyone, and 0, which acts on no one."
    )
    yield (
        "Decision curves: does acting on it do good?",
        [Plots(caption, "Threshold", "Net benefit", plots)],
    )


def _bins(part: _Part) -> list[Any]:
    """Return the rows of each label that has a curve, and its rivals: [clients, labels, strata, bins]."""
    evidence, layout = part.evidence, part.evidence.layout
    labels = [layout.positive] if layout.is_binary else ALL
    return [bins[part.clients][:, labels][:, :, part.strata] for bins in evidence.bins or ()]


def _roc(part: _Part) -> tuple[Any, ...]:
    false_alarms = np.linspace(0, 1, 101)
    each = [
        np.interp(false_alarms, share_from(rivals)[::-1], share_from(own)[::-1])
        for own, rivals in zip(*(bins.sum(axis=(0, 2)) for bins in _bins(part)), strict=True)
        if own.any() and rivals.any()
    ]
    return ([0, *false_alarms], [0, *np.mean(each, axis=0)]) if each else ()


def _working_point(part: _Part) -> list[Dot]:
    found, cleared = (part.figures.get(m, Figure()).value for m in ("sensitivity", "specificity"))
    return [] if math.isnan(found + cleared) else [Dot(1 - cleared, found)]


def _whole_bins(part: _Part) -> tuple[Any, ...]:
    """Return the positive and the negative rows by score, where the mix is the true one, and the edges."""
    is_whole = part.evidence.whole[part.clients][:, part.strata]
    return *(
        np.einsum("klab,ka->b", bins, is_whole) for bins in _bins(part)
    ), part.evidence.tally.edges


def _bands(part: _Part) -> Any:
    effect = largest_effect(part.evidence, part.clients)
    found = calibration(*_whole_bins(part), effect, math.ceil(part.evidence.fewest * effect))
    return np.array([[predicted, *observed] for predicted, observed in found])


def _decision_curve(part: _Part, top: float) -> Plot:
    """The net benefit runs from a quarter of its largest possible value below 0, up to that value."""
    thresholds = np.linspace(0, top, 51)[:-1]
    model, everyone = net_benefits(*_whole_bins(part), thresholds)
    lines = ((thresholds / top, (0.2 + 0.8 * y / everyone[0]).clip(0)) for y in (model, everyone))
    return Plot(part.name, {0: "0", 1: f"{top:.0%}"}, {0.2: "0", 1: f"{everyone[0]:.2f}"}, *lines)


def _definitions(subject: Subject) -> Iterator[str | Table]:
    analysis, tally, columns = (
        subject.analysis,
        subject.analysis.evidence.tally,
        subject.layout.attributes,
    )
    same = f", and the same {joined([*columns])}" if columns else ""
    people = "Intervals and findings allow for one person having several rows."
    if tally.repeats is None and tally.effects is None:
        people = f"A site's {subject.names.case}s are taken to be independent of each other."
    yield (
        f"A subgroup is the {subject.names.case}s at one site that have the same true label{same}. A "
        f"finding is a gap of at least {100 * analysis.min_gap:g} points that chance does not explain. "
        f"This report made {analysis.findings.comparisons:,} comparisons. If everyone were served "
        "equally well, there would be at most a 5% chance of any finding among them all. Each interval "
        f"stands alone, so about one in twenty misses the true value. {people} A gap shows that the "
        "model's errors differ, and not why the cases do."
    )
    if analysis.crowd:
        yield CROWD_DEFINITIONS
    else:
        metrics = analysis.evidence.counts.metrics()
        yield Table.of(
            "",
            {title: [metric_text(m, metrics[m])] for m, title in METRIC_TITLES.items()},
            name_columns=0,
        )
        yield DEFINITIONS


def settings_table(settings: Mapping[str, Any]) -> Table:
    return Table(
        "", ["Setting", "Value"], [[name, str(value)] for name, value in settings.items()], 2
    )
