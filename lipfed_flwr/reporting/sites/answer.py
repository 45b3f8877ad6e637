"""The answer in a few sentences: is there a gap, for whom, why, and how good is the model?"""

import math
from collections.abc import Iterable, Iterator

import pandas as pd

from lipfed_flwr.core.text import is_missing, number, percent
from lipfed_flwr.metrics.findings import Comparison
from lipfed_flwr.reporting import words
from lipfed_flwr.reporting.document import Document
from lipfed_flwr.reporting.sites.details import details
from lipfed_flwr.reporting.sites.limits import limits, not_judged
from lipfed_flwr.reporting.sites.pictures import CAUSES, findings_table, first_picture
from lipfed_flwr.reporting.words import Subject, counted, joined, paragraphs, points

AS_A_WHOLE, NOTES = "The model as a whole", "Good to know"
_MOST_FALLS = 4
_FALLS = {
    "auc": "AUC",
    "balanced_accuracy": "balanced accuracy",
    "observed_over_expected": "calibration",
    "filled": "share of filled cells",
}


def model_document(title: str, subject: Subject, subgroups: pd.DataFrame) -> Document:
    """Return what an audit and a run both say about a model."""
    analysis, found = subject.analysis, subject.analysis.findings
    unjudged, overall = [*not_judged(subject)], [*_overall(subject), *calibration(subject)]
    gaps = [_sites(subject, bool(unjudged)), _categories(subject)]
    largest = [each[0].gap.value if each else 0 for each in (found.at_clients, found.in_categories)]
    if largest[1] > largest[0]:
        gaps.reverse()
    parts: list[Iterable[str]]
    parts = [_crowd(subject), *gaps] if analysis.crowd else [*gaps, _figures(subject)]
    # That no gap was found says little if much was not judged, or if the model hardly works.
    is_guessing = analysis.pooled["balanced_accuracy"].low < 1 / len(subject.layout.labels)
    is_idle = is_guessing or analysis.usual_prediction()
    doubts = [unjudged, overall if is_idle else []]
    parts = [*parts, *doubts] if any(largest) else [*doubts, *parts]
    return Document(
        title,
        paragraphs(reversal(subject), _falls(subject), *parts),
        subject.summary["warnings"],
        _size(subject),
        first_picture(subject.summary, subgroups, subject.names),
        sections={
            "Findings": [findings_table(subject.summary, subject.names)],
            AS_A_WHOLE: [] if is_idle else paragraphs(overall),
            NOTES: [*limits(subject)],
        },
        details=lambda: details(subject, subgroups),
    )


def _size(subject: Subject) -> str:
    evidence, case = subject.evidence, subject.names.case
    sites = counted(int(evidence.answered.sum()), "site")
    if evidence.hidden.any():  # whoever knows the total could work out the rest
        return f"{case.title()}s at {sites}"
    cases = counted(int(evidence.cells.count.sum()) // evidence.copies, case)
    return f"The same {cases} at each of {sites}" if evidence.copies > 1 else f"{cases} at {sites}"


def reversal(subject: Subject) -> Iterator[str]:
    figures = subject.analysis.reversed
    if figure := figures.get(None):
        yield f"The model does clearly worse than guessing ({figure}), as if it were reversed."
    elif turned := subject.reversed:
        sites = joined(
            subject.site(k) + (f" ({figures[k]})" if k in figures else "") for k in turned
        )
        yield (
            f"The labels or the model's outputs look reversed at {sites}: what goes with one label "
            "elsewhere goes with another there. Check how they are coded before you rely on any figure."
        )
        if not figures.keys() >= {*turned}:
            yield "A good figure there only means that the model has learnt the reversal."


def _falls(subject: Subject) -> Iterator[str]:
    """A site's fall is told unless the same figure fell over all the data."""
    summary = subject.summary
    if any(problem["code"] == "trained-on" for problem in summary["problems"]):
        yield "The model was trained on this data, so these figures flatter it."
    found = summary.get("falls", [])
    overall = {(fall["metric"], fall["column"]) for fall in found if not fall["client"]}
    if found := [f for f in found if not f["client"] or (f["metric"], f["column"]) not in overall]:
        yield "This data shows a clear fall from the run's own figures."
    for fall in found[:_MOST_FALLS]:
        metric, client = fall["metric"], fall["client"]
        form = ".2f" if metric in ("auc", "observed_over_expected") else ".0%"
        what = f"The {_FALLS[metric]}" + (f" in '{fall['column']}'" if fall["column"] else "")
        where = f" at {subject.names.site(client)}" if client else ""
        how = "got worse: observed over expected went" if "observed" in metric else "fell"
        yield f"{what}{where} {how} from {fall['before']:{form}} to {fall['now']:{form}}."
    if rest := len(found[_MOST_FALLS:]):
        yield f"summary.json lists {rest} more."
    if lacking := [_FALLS[metric] for metric in summary.get("not_compared", ())]:
        yield f"A fall could go unseen, as the run has no comparable {joined(lacking)}."


def _sites(subject: Subject, is_partial: bool) -> Iterator[str]:
    analysis, findings = subject.analysis, subject.analysis.findings
    elsewhere = "at the other sites"
    if subject.evidence.reference:
        elsewhere = "at the sites that the model was trained on"
    is_told = subject.reversed or analysis.reversed or analysis.crowd
    if found := findings.at_clients:
        if subject.is_all_case_mix:
            yield "The model's error rates differ between sites, as its own risks predict."
        else:
            flagged = subject.sites(dict.fromkeys(each.client for each in found))
            yield "The model does not work equally well at every site."
            yield f"At {flagged}, it does worse for some {subject.names.case}s by more than chance."
        yield _largest(subject, found[0], elsewhere)
        yield from _causes(subject)
    elif "clients" in findings.largest_open and not is_told:
        if is_partial or not subject.evidence.answered.all():
            yield f"Of what could be judged, no group is clearly served worse than {elsewhere}."
        elif subject.summary.get("falls"):
            yield "No site stands out from the others in that fall."
        else:
            yield f"No site was found where any group is served worse than {elsewhere}."
        yield f"That does not prove the sites equal: {_left_open(subject, 'clients')}."


def _categories(subject: Subject) -> Iterator[str]:
    findings, columns = subject.analysis.findings, subject.layout.attributes
    if found := findings.in_categories:
        differing = dict.fromkeys(each.category[0] for each in found if each.category)
        yield f"Across the sites, the model's errors differ by {joined(differing)}."
        yield _largest(subject, found[0], "for the others at the same sites")
    elif "categories" in findings.largest_open:
        gap = f"gap of {100 * subject.analysis.min_gap:g} points or more"
        yield f"No {gap} was found by {' or '.join(columns)}, but {_left_open(subject, 'categories')}."
    elif columns:
        yield f"There are too few cases to compare by {joined(columns)}."


def _largest(subject: Subject, found: Comparison, others: str) -> str:
    return (
        f"The largest gap is for {subject.compared(found)}: the model gets {found.rate:.1%} of them "
        f"right, against {found.other_rate:.1%} {others}."
    )


def _left_open(subject: Subject, kind: str) -> str:
    widest = subject.analysis.findings.largest_open[kind]
    size = points(max(widest.gap.high, 0))
    return f"the largest gap that the data cannot rule out is {size} points, for {subject.compared(widest)}"


def _causes(subject: Subject) -> Iterator[str]:
    """A site is named once, for the first of the causes that it has."""
    if subject.layout.is_binary and subject.evidence.bins is None:
        yield "Without the model's scores, the cause cannot be told."
    causes, told = subject.analysis.causes, set[int | None](subject.reversed)
    for name, text in CAUSES.items():
        having = dict.fromkeys(found.client for found, why in causes.items() if why.name == name)
        if sites := [client for client in having if client not in told]:
            yield f"At {subject.sites(sites)}, {text}."
            told.update(sites)
            if name == "case-mix":
                yield _case_mix_advice(subject, sites)
    if doubted := words.doubted_sites(subject.summary):
        yield f"The data of {joined(map(subject.names.site, doubted))} may be at fault: see its warnings."


def _case_mix_advice(subject: Subject, sites: list[int | None]) -> str:
    """Case mix compares a site's risks with the others', which may all be off."""
    analysis = subject.analysis
    is_off = {*sites, None} & {*analysis.miscalibrated, *analysis.wrong_slopes}
    if is_off or subject.summary.get("falls"):
        return "That does not make those risks right: see their calibration."
    return "No change is advised for that."


def _overall(subject: Subject) -> Iterator[str]:
    analysis, yes = subject.analysis, subject.layout.positive
    pooled, evidence = analysis.pooled, analysis.overall
    if math.isnan(pooled["balanced_accuracy"].value):
        return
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
    yield f"{where}, the model is right for {joined(shares)}."
    if not math.isnan(auc.value):
        yield f"Its AUC is {auc.value:.2f}, where 0.5 is guessing and 1 is perfect."
    if subject.is_positive_doubtful:
        yield "Name the label that the model should detect, with --positive."
    if usual := analysis.usual_prediction():
        yield f"It answers {subject.label(usual[0])} for {usual[1]:.1%} of all {subject.names.case}s."
        yield "That leaves little room for sites to differ."
        if auc.low > 0.5:
            yield "Its scores do tell them apart, so consider another threshold."


def calibration(subject: Subject, whose: str = "Its") -> Iterator[str]:
    analysis = subject.analysis
    if slopes := analysis.wrong_slopes:
        client, slope = min(slopes.items(), key=lambda each: min(each[1], 1 / max(each[1], 1)))
        where = "" if client is None else f" at {subject.site(client)}"
        fault = "overconfident" if slope < 1 else "too cautious"
        yield f"{whose} probabilities are {fault}{where}: the calibration slope is {slope:z.2f}, not 1."
        if others := [k for k in slopes if k != client]:
            yield f"It is far from 1 at {subject.sites(others)} too."
    if off := analysis.miscalibrated:
        ratios = {k: analysis.by_client[k]["observed_over_expected"].value for k in off}
        worst = max(off, key=lambda k: abs(ratios[k] - 1))
        cases = subject.cases(subject.layout.positive)
        yield f"{whose} probabilities are clearly off at {counted(len(off), 'site')}."
        yield f"At {subject.site(worst)}, {cases} are {ratios[worst]:.2f} times as common as predicted."


def _figures(subject: Subject) -> Iterator[str]:
    evidence, groups = subject.evidence, subject.layout.groups
    cells, metrics = evidence.cells, evidence.counts.metrics()

    def name(cell: int) -> str:
        client, group = divmod(cell, len(groups))
        return f"{subject.names.cases(groups[group])} at {subject.site(client)}"

    if is_missing(metrics["accuracy"]):
        yield "No site has enough cases of two labels to report its accuracy (hide-below)."
    else:
        yield f"Accuracy is {percent(metrics['accuracy'])} on average over the sites."
    yield words.worst_text("subgroup", name, cells.value, cells.size, evidence.judged)
    if not is_missing(discrepancy := metrics["subgroup_discrepancy"]):
        floor = words.floor_text(subject.summary["sampling_floor"], evidence)
        yield (
            "The subgroup discrepancy, a typical group's gap between its best and worst site, is "
            f"{number(discrepancy)}. Sampling alone would give {floor}."
        )


def _crowd(subject: Subject) -> Iterator[str]:
    """One small site's figures are mostly chance, so none is named for doing worst."""
    crowd, has_spread = subject.analysis.crowd, subject.analysis.has_spread
    assert crowd is not None
    verdict = (
        "differ by more than chance" if has_spread else "show no clear difference that matters"
    )
    spread, low, high = map(points, crowd.spread)
    yield (
        f"Many of the {len(crowd.sizes):,} sites are too small to judge alone. Judged together, they "
        f"{verdict}: the standard deviation of their true accuracies is {spread} points (95% "
        f"interval {low} to {high}). Accuracy is {percent(subject.summary['accuracy'])} on average."
    )
    yield words.worst_tenth_text(subject.summary)
    groups, names = crowd.groups, [*map(subject.names.cases, subject.layout.groups)]
    is_judged = groups.count >= max(subject.evidence.min_size, 1)
    yield words.worst_text("group", names.__getitem__, groups.value, groups.size, is_judged)
