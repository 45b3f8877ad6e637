"""What the report on one model folds away: every figure of every site, curves and definitions."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lipfed_flwr.core.text import METRIC_TITLES, MISSING, metric_text, percent
from lipfed_flwr.metrics.curves import calibration, net_benefits, share_from
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.metrics.performance import ALL, largest_effect
from lipfed_flwr.reporting.document import Cell, Dot, Plot, Plots, Sections, Table
from lipfed_flwr.reporting.sites import pictures
from lipfed_flwr.reporting.words import Subject, Summary, figure_text, joined

_MOST_SITE_ROWS, _MOST_SITE_CURVES, _MOST_CATEGORY_CURVES = 100, 24, 12
_SHARES = {0.0: "0", 1.0: "100%"}
# Each metric's title and meaning, in the order of the plots.
_METRICS = {
    "sensitivity": ("Sensitivity", "Of the {yes}, the share that the model detects."),
    "specificity": ("Specificity", "Of the {no}, the share that the model rightly clears."),
    "auc": ("AUC", "How well the scores tell the cases apart, at any threshold. 0.5 is guessing."),
    "observed_over_expected": ("Observed over expected", "Above 1, more {yes} than predicted."),
    "calibration_slope": ("Calibration slope", "1 is right. Below 1, the risks are too extreme."),
    "calibration_intercept": ("Calibration intercept", "0 is right. Above 0, risks are too low."),
    "ppv": ("Positive predictive value", "Of those called {label}, the share that really are."),
    "npv": ("Negative predictive value", "Of those called {other}, the share that really are."),
    "selection_rate": ("Selection rate", "The share of all cases that are called {label}."),
    "balanced_accuracy": ("Balanced accuracy", "The share it gets right, as a mean over labels."),
    "accuracy": ("Accuracy", "The share it gets right. It depends on how common each label is."),
    "expected_auc": ("Expected AUC", "The AUC if the risks came true. Alike cases make it lower."),
    "brier": ("Brier score", "The mean squared error of the risks. 0 is perfect."),
    "net_benefit": ("Net benefit", "Right alarms less false ones, weighed at a risk of {risk}."),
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

    title: str
    figures: dict[str, Figure]
    evidence: Evidence
    worse: Sequence[int] = ()
    """The labels in which it has a finding."""
    clients: Any = ALL
    strata: Any = ALL

    @property
    def name(self) -> Cell:
        return Cell(self.title, is_finding=bool(self.worse))

    def bins(self) -> list[Any]:
        """Return the rows of each label that has a curve, and its rivals, by client and stratum."""
        layout, both = self.evidence.layout, self.evidence.bins or ()
        labels = [layout.positive] if layout.is_binary else ALL
        return [bins[self.clients][:, labels][:, :, self.strata] for bins in both]

    def whole_bins(self) -> tuple[Any, Any, Any]:
        """Return the positive and the negative rows where their mix is true, and the bins' edges."""
        is_whole = self.evidence.whole[self.clients][:, self.strata]
        positives, negatives = (np.einsum("klab,ka->b", bins, is_whole) for bins in self.bins())
        return positives, negatives, self.evidence.tally.edges


def details(subject: Subject, subgroups: pd.DataFrame) -> Sections:
    analysis, clients = subject.analysis, subject.layout.clients
    every, sites = _Part("All sites", analysis.pooled, analysis.overall), _sites(subject)
    categories, heat_map = [*_categories(subject)], None
    if analysis.crowd:
        subgroups = subgroups[subgroups["client"].isin([clients[p.clients[0]] for p in sites])]
    if analysis.crowd or len(clients) > pictures.MOST_HEAT_ROWS:  # or else it came first
        heat_map = pictures.heat_map(subgroups, subject.names, subject.summary["findings"])
    introduction = (
        "A dot is the measured value, and its bar is the 95% interval: where the true value plausibly "
        "lies. The dashed line is the value over all sites, and a star marks a finding."
    )
    if left_out := len(clients) - len(sites):
        introduction += f" {left_out:,} small or accurate sites without one are only in sites.csv."
    rows = [every, *sorted(sites, key=lambda part: part.clients), *categories]
    panels = [every, *sites[:_MOST_SITE_CURVES], *categories[:_MOST_CATEGORY_CURVES]]
    has_scores = analysis.overall.bins is not None
    has_risks = has_scores and subject.layout.scale.gives_probabilities
    return {
        "The causes of the findings": [_causes(subject), _moved_thresholds(subject)],
        "Every subgroup": [heat_map],
        "Each site against all sites": [introduction, *_forests(subject, rows, _METRICS)],
        "What to expect at a new site": [_new_site(subject.summary)],
        "ROC curves": [_roc_curves(panels)] if has_scores else [],
        "Calibration and decision curves": _risk_curves(panels) if has_risks else [],
        "How to read this": [*_definitions(subject)],
    }


def sites_tables(subject: Subject, metrics: Iterable[str]) -> Iterator[Table]:
    return _forests(subject, sorted(_sites(subject), key=lambda part: part.clients), metrics)


def _sites(subject: Subject) -> list[_Part]:
    """Those with a finding come first, and then the least accurate, unless they are a crowd's."""
    analysis, found = subject.analysis, subject.analysis.findings.at_clients
    worst_first = analysis.evidence.counts.client_accuracy.argsort().tolist()
    if analysis.crowd:
        worst_first = [k for k in worst_first if not analysis.crowd.are_small[k]]
    parts = []
    for k in [*dict.fromkeys([each.client for each in found] + worst_first)][:_MOST_SITE_ROWS]:
        worse = [each.label for each in found if each.client == k]
        parts.append(_Part(subject.site(k), analysis.by_client[k], subject.evidence, worse, [k]))
    return parts


def _categories(subject: Subject) -> Iterator[_Part]:
    analysis = subject.analysis
    for name, mask in subject.layout.categories().items():
        worse = [each.label for each in analysis.findings.in_categories if each.category == name]
        yield _Part(
            " = ".join(name), analysis.by_category[name], analysis.overall, worse, ALL, mask
        )


def _forests(subject: Subject, parts: list[_Part], metrics: Iterable[str]) -> Iterator[Table]:
    """Yield the metrics that have any figure, three to a table."""
    yes, columns = subject.layout.positive, []
    words = {"yes": subject.cases(yes), "no": subject.cases(1 - yes), "label": subject.label(yes)}
    words |= {"other": subject.label(1 - yes), "risk": f"{subject.analysis.threshold_used:.3g}"}
    titles = _METRICS | (_WITHOUT_A_POSITIVE if subject.is_positive_doubtful else {})
    for metric in metrics:
        figures = [part.figures.get(metric, Figure()) for part in parts]
        if not np.isnan(figures).all():
            title, meaning = (text.format(**words) for text in titles[metric])
            label = {"sensitivity": yes, "specificity": 1 - yes}.get(metric)
            cells = [
                Cell(figure_text(metric, figure), is_finding=label in part.worse)
                for part, figure in zip(parts, figures, strict=True)
            ]
            line = subject.analysis.pooled[metric].value
            columns.append(pictures.forest_column(title, metric, figures, cells, line, meaning))
    for start in range(0, len(columns), 3):
        three = {"Site": [part.name for part in parts]} | dict(columns[start : start + 3])
        yield Table.of("", three, kind="forest", most_in_terminal=20)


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


def _new_site(summary: Summary) -> Table:
    rows = []
    for metric, each in summary.get("new_site", {}).items():
        typical = figure_text(metric, Figure(each["value"], each["low"], each["high"]))
        title = _METRICS[metric][0]
        rows.append([title, typical, new_site_range(each), f"{each['i_squared']:.0%}"])
    caption = (
        "A random-effects summary. Of other sites like these, 19 in 20 would have a true value within "
        "the range. It is rough with fewer than ten sites. I² is the share of the differences between "
        "sites that is not chance."
    )
    if summary.get("kind") != "audit" and "held_out" not in summary:
        caption += " These sites trained the model, which flatters it. hold-out-sites avoids that."
    header = ["Figure", "Typical site (95% interval)", "Range at a new site", "I²"]
    return Table(caption, header, rows)


def new_site_range(figures: Summary) -> str:
    return f"{figures['new_site_low']:z.2f} to {figures['new_site_high']:z.2f}"


def _roc_curves(parts: Sequence[_Part]) -> Plots:
    false_alarms, plots = np.linspace(0, 1, 101), list[Plot]()
    for part in parts:
        each = [
            np.interp(false_alarms, share_from(rivals)[::-1], share_from(own)[::-1])
            for own, rivals in zip(*(bins.sum(axis=(0, 2)) for bins in part.bins()), strict=True)
            if own.any() and rivals.any()
        ]
        if each:
            line = [0, *false_alarms], [0, *np.mean(each, axis=0)]
            dots = _working_point(part) + _working_point(parts[0], "ring")
            plots.append(
                Plot(part.name, _SHARES, _SHARES, line, plots[0].line if plots else (), dots)
            )
    caption = (
        "Each curve shows what every possible threshold would give. Nearer the top left is better, "
        "and the dashed curve is all sites together. "
    ) + (
        "The dot is where the model works now, and the ring is that for all sites. A dot that has slid "
        "along the same curve is a matter of the threshold, and a lower curve is poorer separation."
        if parts[0].evidence.layout.is_binary
        else "It is the mean over the labels, each against the rest."
    )
    return Plots(caption, "False alarms", "Detected", plots)


def _working_point(part: _Part, kind: str = "") -> list[Dot]:
    found, cleared = (part.figures.get(m, Figure()).value for m in ("sensitivity", "specificity"))
    return [] if math.isnan(found + cleared) else [Dot(1 - cleared, found, kind=kind)]


def _risk_curves(parts: Sequence[_Part]) -> list[Plots]:
    bands = [_bands(part) for part in parts]
    highest = max((band[:2].max() for each in bands for band in each), default=1)
    top = next(limit for limit in (0.02, 0.05, 0.1, 0.2, 0.5, 1) if highest <= limit)
    axis, diagonal = {0.0: "0", 1.0: f"{top:.0%}"}, [[0, 1], [0, 1]]
    thresholds, risks, decisions = np.linspace(0, top, 51)[:-1], [], []
    for part, each in zip(parts, bands, strict=True):
        if len(places := (each / top).clip(max=1)):
            dots = [Dot(*band) for band in places]
            risks.append(Plot(part.name, axis, axis, places.T[:2], diagonal, dots))
        if part.figures.get("observed_over_expected", Figure()).value > 0:
            both = net_benefits(*part.whole_bins(), thresholds)
            most = both[1][0]  # the plot runs from a quarter of that below 0, up to it
            model, everyone = ((thresholds / top, (0.2 + 0.8 * y / most).clip(0)) for y in both)
            decisions.append(Plot(part.name, axis, {0.2: "0", 1: f"{most:.2f}"}, model, everyone))
    of_risks = (
        "Do the probabilities come true? Cases are sorted into bands by their score. On the diagonal, "
        "the predicted share is the observed one. Above it the model predicts too little."
    )
    of_decisions = (
        "Does acting on the model do good? The threshold is the risk at which you would act. The model "
        "is of use where it beats both the dashed line, which acts on everyone, and 0, which acts on no one."
    )
    return [
        Plots(of_risks, "Predicted", "Observed", risks),
        Plots(of_decisions, "Threshold", "Net benefit", decisions),
    ]


def _bands(part: _Part) -> Any:
    effect = largest_effect(part.evidence, part.clients)
    found = calibration(*part.whole_bins(), effect, math.ceil(part.evidence.fewest * effect))
    return np.array([[predicted, *observed] for predicted, observed in found])


def _definitions(subject: Subject) -> Iterator[str | Table]:
    analysis, tally, columns = subject.analysis, subject.evidence.tally, subject.layout.attributes
    same = f", and the same {joined(columns)}" if columns else ""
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
        row = [metric_text(name, metrics[name]) for name in METRIC_TITLES]
        yield Table("", [*METRIC_TITLES.values()], [row], name_columns=0)
        yield DEFINITIONS
