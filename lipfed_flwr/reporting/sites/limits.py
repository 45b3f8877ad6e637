"""What could not be judged, and what the figures leave out."""

from collections.abc import Iterator

import numpy as np

from lipfed_flwr.reporting.sites.subject import Subject
from lipfed_flwr.reporting.words import counted, joined, points

POOLED_NOTE = (
    "Subgroups under hide-below count in the figures over all sites, and are never shown singly. "
    "A group that is that small even over all the small sites is in no figure."
)
_COARSE_BINS, _ABSENT = 64, ("lost-site", "absent-site")


def not_judged(subject: Subject) -> list[str]:
    analysis, summary, evidence, lines = (
        subject.analysis,
        subject.summary,
        subject.analysis.evidence,
        [],
    )
    absent = [p["site"] for p in summary["problems"] if p["code"] in _ABSENT and p["site"]]
    if absent := [*absent, *(summary.get("missing_clients", ()) if "round" in summary else ())]:
        names = joined([*map(subject.names.site, absent)])
        lines.append(f"In no figure, and perhaps served worse than any here: {names}.")
    unseen = np.flatnonzero(~analysis.overall.by_label.count.any(axis=0)).tolist()
    if evidence.fewest and unseen:
        lines.append(
            f"No site has enough {joined([*map(subject.cases, unseen)])} to report (hide-below). "
            "The model may miss all of them, and no figure here would show it."
        )
    return lines if analysis.crowd else [*lines, *_too_few(subject)]


def _too_few(subject: Subject) -> Iterator[str]:
    evidence, findings = subject.analysis.evidence, subject.analysis.findings
    sites, labels = int(evidence.answered.sum()), dict[int, list[int]]()
    for client, label in findings.not_judged:
        labels.setdefault(client, []).append(label)
    every = (evidence.hidden | (evidence.cells.count > 0)).any(axis=(0, 2)).sum()
    whole = [client for client, own in labels.items() if len(own) == every]
    if len(whole) == sites or not every:
        few = f"no label has {evidence.min_size} cases both at one site and elsewhere"
        reason = "there is only one" if sites == 1 and not evidence.reference else few
        yield f"Sites could not be judged against each other: {reason}."
    elif labels:
        parts = ((k, label) for k, own in labels.items() if k not in whole for label in own)
        names = [
            *map(subject.site, whole),
            *(f"{subject.cases(y)} at {subject.site(k)}" for k, y in parts),
        ]
        yield f"These could not be judged, for too few cases to compare: {joined(names)}."
    if findings.unmatched:
        yield (
            f"{subject.sites(findings.unmatched)} could not be judged by "
            f"{joined([*subject.layout.attributes])}, having values that are rare, or that the other "
            "sites lack. Whole labels are compared there."
        )
    if small := evidence.counts.too_small:
        yield (
            f"Too small to judge: {small} of {(evidence.tally.count > 0).sum()} subgroups, with under "
            f"{evidence.min_size} {subject.names.case}s (min-subgroup-size)."
        )


def limits(subject: Subject) -> Iterator[str]:
    """Yield what was left out of the figures, or makes them less exact."""
    analysis, findings, evidence = (
        subject.analysis,
        subject.analysis.findings,
        subject.analysis.overall,
    )
    widest = findings.largest_open.get("clients")
    if (
        widest
        and findings.detectable < widest.gap.high
        and not (findings.at_clients or analysis.crowd)
    ):
        yield (
            f"In a subgroup of typical size, a gap under {points(findings.detectable)} points could "
            "easily have been missed."
        )
    if evidence is not analysis.evidence:
        yield POOLED_NOTE
    elif evidence.hidden.any():
        yield (
            f"Subgroups of fewer than {evidence.fewest} people are hidden (hide-below), like empty "
            "ones. They are not judged, and count in a site's rates only where that many are pooled."
        )
    if evidence.layout.is_binary and not evidence.whole.all():
        yield (
            "Where one label is hidden, figures that need the true mix of labels, such as "
            "calibration, leave out the other label's cases of the same site and group too."
        )
    if not analysis.crowd:
        yield from _limits_at_sites(subject)
    if evidence.tally.rounded is not None and evidence.tally.rounded.any():
        yield (
            "Where a subgroup has few right or few wrong answers, their number is rounded by "
            "about half a case, in every figure (hide-below)."
        )
    if findings.too_small_to_matter:
        yield (
            f"Not listed: {counted(findings.too_small_to_matter, 'gap')} beyond chance, but "
            f"under the {100 * analysis.min_gap:g} points that count as mattering (min-gap)."
        )
    if not evidence.layout.scale.gives_probabilities:
        yield "Points are no probabilities, so there is no calibration."
    if (edges := evidence.tally.edges) is not None and len(edges) <= _COARSE_BINS:
        yield (
            f"Scores were counted in only {len(edges) - 1} bins, which makes every AUC too low, "
            "and curves and moved thresholds rough."
        )


def _limits_at_sites(subject: Subject) -> Iterator[str]:
    evidence = subject.analysis.evidence
    sizes, is_empty, fits = evidence.counts.sizes, evidence.by_label.count == 0, evidence.tally.fits
    marks = {
        "too few people have a second label to report an accuracy": evidence.answered
        & (sizes == 0),
        f"the accuracy rests on under {evidence.min_size} cases": (sizes > 0)
        & (sizes < evidence.min_size),
    }
    if evidence.fewest:
        lacks_label = is_empty.any(axis=1) & (evidence.rest[:, -1, 0] == 0) & (sizes > 0)
        marks["the accuracy leaves out any cases of a label that is hidden there"] = lacks_label
    if evidence.fewest and fits is not None:
        has_rows = (evidence.cells.count * evidence.whole[:, None]).any(axis=(1, 2))
        text = (
            "the scores are so sure or so few that a Brier score or calibration slope would count"
        )
        marks[f"{text} the errors (hide-below)"] = has_rows & ~fits.any(axis=(1, 2))
    for text, sites in marks.items():
        if sites.any():
            yield f"At {subject.sites(np.flatnonzero(sites))}, {text}."
    absent = is_empty & ~evidence.hidden.any(axis=2) & ~is_empty.all(axis=1, keepdims=True)
    if gaps := [f"{subject.cases(label)} at {subject.site(k)}" for k, label in np.argwhere(absent)]:
        yield f"There are no {joined(gaps, 4)}, so figures that need them are empty."
