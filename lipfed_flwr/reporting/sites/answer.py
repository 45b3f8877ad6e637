"""The answer in a few sentences: is there a gap, for whom, why, and how good is the model?"""

import math

import numpy as np

from lipfed_flwr.core.text import is_missing, number, percent
from lipfed_flwr.metrics.findings import Comparison
from lipfed_flwr.metrics.intervals import worst_interval
from lipfed_flwr.reporting.sites.limits import not_judged
from lipfed_flwr.reporting.sites.pictures import warnings_about
from lipfed_flwr.reporting.sites.subject import Subject
from lipfed_flwr.reporting.words import (
    counted,
    joined,
    points,
    worst_sentence,
    worst_tenth_sentence,
)

_MOST_FALLS = 4
_FALLS = {
    "auc": "AUC",
    "balanced_accuracy": "balanced accuracy",
    "observed_over_expected": "calibration",
    "filled": "share of filled cells",
}
_CAUSES = {
    "threshold": "the threshold does not suit the site",
    "separation": "the model tells the cases apart less well",
    "case-mix": "the model is right and the cases differ, so no change is advised",
}


def answer(subject: Subject) -> tuple[list[str], list[str]]:
    """Return the paragraphs that a reader must not miss, and those on the model as a whole."""
    analysis, found = subject.analysis, subject.analysis.findings
    unjudged, overall = not_judged(subject), _overall(subject)
    gaps = [_sites(subject, bool(unjudged)), _categories(subject)]
    largest = [each[0].gap.value if each else 0 for each in (found.at_clients, found.in_categories)]
    if largest[1] > largest[0]:
        gaps.reverse()
    parts = [_crowd(subject), *gaps] if analysis.crowd else [*gaps, _figures(subject)]
    # That no gap was found says little if much was not judged, or if the model hardly works.
    is_idle = _is_idle(subject)
    doubts = [unjudged, overall if is_idle else []]
    parts = [*parts, *doubts] if any(largest) else [*doubts, *parts]
    parts = [reversal(subject), _falls(subject), *parts, calibration(subject)]
    return [" ".join(part) for part in parts if part], [] if is_idle else [" ".join(overall)]


def size(subject: Subject) -> str:
    evidence, case = subject.analysis.evidence, subject.names.case
    sites = counted(int(evidence.answered.sum()), "site")
    if evidence.hidden.any():  # whoever knows the total could work out the rest
        return f"{case.title()}s at {sites}"
    cases = counted(int(evidence.cells.count.sum()) // evidence.copies, case)
    return f"The same {cases} at each of {sites}" if evidence.copies > 1 else f"{cases} at {sites}"


def reversal(subject: Subject) -> list[str]:
    figures = subject.analysis.reversed
    if figure := figures.get(None):
        return [f"The model does clearly worse than guessing ({figure}), as if it were reversed."]
    if not subject.reversed:
        return []
    sites = [
        subject.site(k) + (f" ({figures[k]})" if k in figures else "") for k in subject.reversed
    ]
    lines = [
        f"The labels or the model's outputs look reversed at {joined(sites)}: what goes with one "
        "label elsewhere goes with another there. Check how they are coded before you rely on any "
        "figure."
    ]
    if not figures.keys() >= {*subject.reversed}:
        lines.append("A good figure there only means that the model has learnt the reversal.")
    return lines


def _falls(subject: Subject) -> list[str]:
    """A site's fall is told unless the same figure fell over all the data."""
    summary, lines = subject.summary, []
    if any(problem["code"] == "trained-on" for problem in summary["problems"]):
        lines.append("The model was trained on this data, so these figures flatter it.")
    found = summary.get("falls", [])
    overall = {(fall["metric"], fall["column"]) for fall in found if not fall["client"]}
    if found := [f for f in found if not f["client"] or (f["metric"], f["column"]) not in overall]:
        lines.append("This data shows a clear fall from the run's own figures.")
    for fall in found[:_MOST_FALLS]:
        metric, client = fall["metric"], fall["client"]
        form = ".2f" if metric in ("auc", "observed_over_expected") else ".0%"
        what = f"The {_FALLS[metric]}" + (f" in '{fall['column']}'" if fall["column"] else "")
        where = f" at {subject.names.site(client)}" if client else ""
        how = "got worse: observed over expected went" if "observed" in metric else "fell"
        lines.append(f"{what}{where} {how} from {fall['before']:{form}} to {fall['now']:{form}}.")
    if rest := len(found[_MOST_FALLS:]):
        lines.append(f"summary.json lists {rest} more.")
    if lacking := [_FALLS[metric] for metric in summary.get("not_compared", ())]:
        lines.append(f"A fall could go unseen, as the run has no comparable {joined(lacking)}.")
    return lines


def _sites(subject: Subject, is_partial: bool) -> list[str]:
    analysis, summary, findings = subject.analysis, subject.summary, subject.analysis.findings
    elsewhere = "at the other sites"
    if analysis.evidence.reference:
        elsewhere = "at the sites that the model was trained on"
    if found := findings.at_clients:
        flagged = dict.fromkeys(each.client for each in found)
        lines = [
            "The model's error rates differ between sites, as its own risks predict."
            if subject.is_all_case_mix
            else f"The model does not work equally well at every site. At {subject.sites(flagged)}, "
            f"some {subject.names.case}s are served worse than {elsewhere}, by more than chance.",
            _largest(subject, found[0], elsewhere),
            *_causes(subject),
        ]
        sites = [subject.layout.clients[k] for k in flagged if k is not None]
        if doubted := [subject.names.site(name) for name in sites if warnings_about(name, summary)]:
            lines.append(f"The data of {joined(doubted)} may be at fault: see its warnings.")
        return lines
    if (
        subject.reversed
        or analysis.reversed
        or analysis.crowd
        or "clients" not in findings.largest_open
    ):
        return []
    start = f"No site was found where any group is served worse than {elsewhere}."
    if is_partial or not analysis.evidence.answered.all():
        start = f"Of what could be judged, no group is clearly served worse than {elsewhere}."
    elif summary.get("falls"):
        start = "No site stands out from the others in that fall."
    return [start, f"That does not prove the sites equal: {_left_open(subject, 'clients')}."]


def _categories(subject: Subject) -> list[str]:
    findings, columns = subject.analysis.findings, list(subject.layout.attributes)
    if found := findings.in_categories:
        differing = list(dict.fromkeys(each.category[0] for each in found if each.category))
        return [
            f"Across the sites, the model's errors differ by {joined(differing)}.",
            _largest(subject, found[0], "for the others at the same sites"),
        ]
    if "categories" in findings.largest_open:
        gap = f"gap of {100 * subject.analysis.min_gap:g} points or more"
        return [
            f"No {gap} was found by {' or '.join(columns)}, but {_left_open(subject, 'categories')}."
        ]
    return [f"There are too few cases to compare by {joined(columns)}."] if columns else []


def _largest(subject: Subject, found: Comparison, others: str) -> str:
    return (
        f"The largest gap is for {subject.compared(found)}: the model gets {found.rate:.1%} of them "
        f"right, against {found.other_rate:.1%} {others}."
    )


def _left_open(subject: Subject, kind: str) -> str:
    widest = subject.analysis.findings.largest_open[kind]
    size = points(max(widest.gap.high, 0))
    return f"the largest gap that the data cannot rule out is {size} points, for {subject.compared(widest)}"


def _causes(subject: Subject) -> list[str]:
    """A site is named once, for the first of the causes that it has."""
    if subject.layout.is_binary and subject.analysis.evidence.bins is None:
        return ["Without the model's scores, the cause cannot be told."]
    lines, told = [], set[int | None](subject.reversed)
    for name, text in _CAUSES.items():
        having = (
            found.client for found, why in subject.analysis.causes.items() if why.name == name
        )
        if sites := [client for client in dict.fromkeys(having) if client not in told]:
            lines.append(f"At {subject.sites(sites)}, {text}.")
            told.update(sites)
    return lines


def _is_idle(subject: Subject) -> bool:
    lowest, chance = (
        subject.analysis.pooled["balanced_accuracy"].low,
        1 / len(subject.layout.labels),
    )
    return bool(subject.analysis.usual_prediction() or lowest < chance)


def _overall(subject: Subject) -> list[str]:
    pooled, evidence, yes = (
        subject.analysis.pooled,
        subject.analysis.overall,
        subject.layout.positive,
    )
    if math.isnan(pooled["balanced_accuracy"].value):
        return []
    where, auc = "Over all sites", pooled["auc"]
    if evidence.fewest and not evidence.by_label.count[evidence.answered].all():
        where = "Over what the sites can report"
    shares = [f"{pooled['balanced_accuracy'].value:.1%}, as a mean over the labels"]
    if subject.layout.is_binary:
        shares = [
            f"{pooled[metric].value:.1%} of the {subject.cases(label)}"
            + ("" if subject.is_positive_doubtful else f" ({metric})")
            for metric, label in (("sensitivity", yes), ("specificity", 1 - yes))
        ]
    lines = [f"{where}, the model is right for {joined(shares)}."]
    if not math.isnan(auc.value):
        lines.append(f"Its AUC is {auc.value:.2f}, where 0.5 is guessing and 1 is perfect.")
    if subject.is_positive_doubtful:
        lines.append("Set positive to the label that the model should detect.")
    if usual := subject.analysis.usual_prediction():
        lines.append(
            f"It answers {subject.label(usual[0])} for {usual[1]:.1%} of all {subject.names.case}s, "
            "which leaves little room for sites to differ."
        )
        if auc.low > 0.5:
            lines.append("Its scores do tell them apart, so consider another threshold.")
    return lines


def calibration(subject: Subject, whose: str = "The model's") -> list[str]:
    analysis, faults = subject.analysis, []
    if slopes := analysis.wrong_slopes:
        client, slope = min(slopes.items(), key=lambda each: min(each[1], 1 / max(each[1], 1)))
        where = "" if client is None else f" at {subject.site(client)}"
        where += f", and off at {counted(len(slopes) - 1, 'other site')}" * (len(slopes) > 1)
        fault = "overconfident" if slope < 1 else "too cautious"
        faults.append(f"{fault}{where}: the calibration slope is {slope:z.2f}, and not 1")
    if off := analysis.miscalibrated:
        ratios = {k: analysis.by_client[k]["observed_over_expected"].value for k in off}
        worst = max(off, key=lambda k: abs(ratios[k] - 1))
        faults.append(
            f"clearly off at {counted(len(off), 'site')}: at {subject.site(worst)}, "
            f"{subject.cases(subject.layout.positive)} are {ratios[worst]:.2f} times as common as predicted"
        )
    return [f"{whose} probabilities are {'. They are also '.join(faults)}."] if faults else []


def _figures(subject: Subject) -> list[str]:
    evidence, summary = subject.analysis.evidence, subject.summary
    counts, lines = evidence.counts, []
    if not counts.sizes.any():
        return ["No site has enough cases of two labels to report its accuracy (hide-below)."]
    metrics = counts.metrics()
    lines.append(f"Accuracy is {percent(metrics['accuracy'])} on average over the sites.")
    if evidence.judged.any():
        rates = np.where(evidence.judged, evidence.cells.value, np.inf)
        client, label, stratum = map(int, np.unravel_index(rates.argmin(), rates.shape))
        place = f"{subject.cases(label, stratum)} at {subject.site(client)}"
        lines.append(worst_sentence("subgroup", place, rates.min(), *evidence.worst_interval))
    if not is_missing(discrepancy := metrics["subgroup_discrepancy"]):
        lines.append(
            "The subgroup discrepancy, a typical group's gap between its best and worst site, is "
            f"{number(discrepancy)}. Sampling alone would give about {number(summary['sampling_floor'])}."
        )
    return lines


def _crowd(subject: Subject) -> list[str]:
    """One small site's figures are mostly chance, so none is named for doing worst."""
    analysis, summary, crowd = subject.analysis, subject.summary, subject.analysis.crowd
    assert crowd is not None
    verdict = (
        "differ by more than chance" if analysis.has_spread else "show no difference that matters"
    )
    spread, low, high = map(points, crowd.spread)
    lines = [
        f"Many of the {len(crowd.sizes):,} sites are too small to judge alone. Judged together, they "
        f"{verdict}: the standard deviation of their true accuracies is {spread} points (95% "
        f"interval {low} to {high}).",
        f"Accuracy is {percent(summary['accuracy'])} on average.",
        worst_tenth_sentence(summary["worst_tenth_accuracy"], summary["worst_tenth_by_chance"]),
    ]
    groups = crowd.groups
    if (is_judged := groups.count >= max(crowd.shown.min_size, 1)).any():
        rates = np.where(is_judged, groups.value, np.inf)
        place = subject.names.cases(subject.layout.groups[rates.argmin()])
        interval = worst_interval(groups[is_judged].value, groups[is_judged].size)
        lines.append(worst_sentence("group over all sites", place, rates.min(), *interval))
    return lines
