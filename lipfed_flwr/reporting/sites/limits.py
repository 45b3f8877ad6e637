"""What could not be judged, and what the figures leave out."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from lipfed_flwr.core.types import Marks
from lipfed_flwr.reporting.words import Subject, counted, joined, points

POOLED_NOTE = (
    "Subgroups under hide-below count in the figures over all sites, and are never shown singly. "
    "A group that is that small even over all the small sites is in no figure."
)
_COARSE_BINS, _ABSENT = 64, ("lost-site", "absent-site")


def not_judged(subject: Subject) -> Iterator[str]:
    analysis, summary = subject.analysis, subject.summary
    absent = [p["site"] for p in summary["problems"] if p["code"] in _ABSENT and p["site"]]
    if absent := [*absent, *(summary.get("missing_clients", ()) if "round" in summary else ())]:
        names = joined(map(subject.names.site, absent))
        yield f"In no figure, and perhaps served worse than any here: {names}."
    unseen = np.flatnonzero(~analysis.overall.by_label.count.any(axis=0)).tolist()
    if subject.evidence.fewest and unseen:
        yield (
            f"No site has enough {joined(map(subject.cases, unseen))} to report (hide-below). The "
            "model may miss all of them, and no figure here would show it."
        )
    if not analysis.crowd:
        yield from _too_few(subject)


def _too_few(subject: Subject) -> Iterator[str]:
    evidence, findings = subject.evidence, subject.analysis.findings
    sites, every = evidence.answered.sum(), evidence.labels_that_occur.sum()
    whole = [k for k, n in Counter(k for k, _ in findings.not_judged).items() if n == every]
    if len(whole) == sites or not every:
        few = f"no label has {evidence.min_size} cases both at one site and elsewhere"
        reason = "there is only one" if sites == 1 and not evidence.reference else few
        yield f"Sites could not be judged against each other: {reason}."
    elif findings.not_judged:
        parts = ((k, label) for k, label in findings.not_judged if k not in whole)
        names = [subject.site(k) for k in whole]
        names += (f"{subject.cases(label)} at {subject.site(k)}" for k, label in parts)
        yield f"These could not be judged, for too few cases to compare: {joined(names)}."
    if findings.unmatched:
        yield (
            f"{subject.sites(findings.unmatched)} could not be judged by "
            f"{joined(subject.layout.attributes)}, having values that are rare, or that the other "
            "sites lack. Whole labels are compared there."
        )
    if small := evidence.counts.too_small:
        yield (
            f"Too small to judge: {small} of {(evidence.tally.count > 0).sum()} subgroups, with under "
            f"{evidence.min_size} {subject.names.case}s (min-subgroup-size)."
        )


def limits(subject: Subject) -> Iterator[str]:
    """Yield what was left out of the figures, or makes them less exact."""
    analysis = subject.analysis
    findings, evidence = analysis.findings, analysis.overall
    widest = None if findings.at_clients or analysis.crowd else findings.largest_open.get("clients")
    if widest and findings.detectable < widest.gap.high:
        yield (
            f"In a subgroup of typical size, a gap under {points(findings.detectable)} points could "
            "easily have been missed."
        )
    if evidence is not analysis.evidence:
        yield POOLED_NOTE
    elif evidence.hidden.any():
        yield (
            f"Subgroups of fewer than {evidence.fewest} people are hidden (hide-below), like empty "
            "ones. They are not judged, and count in a site's rates only if together they have as many."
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
            "For privacy (hide-below), a small number of right or wrong answers is blurred: 3 and 4 "
            "both count as 3.5, for example."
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
    evidence = subject.evidence
    sizes, is_empty, fits = evidence.counts.sizes, evidence.by_label.count == 0, evidence.tally.fits

    def at(sites: Marks, text: str) -> list[str]:
        return [f"At {subject.sites(np.flatnonzero(sites))}, {text}."] if sites.any() else []

    yield from at(evidence.answered & (sizes == 0), "too few have a second label for an accuracy")
    is_tiny = (sizes > 0) & (sizes < evidence.min_size)
    yield from at(is_tiny, f"the accuracy rests on under {evidence.min_size} cases")
    if evidence.fewest:
        lacks_label = is_empty.any(axis=1) & (evidence.rest[:, -1, 0] == 0) & (sizes > 0)
        yield from at(lacks_label, "the accuracy leaves out any cases of a label that is hidden")
    if evidence.fewest and fits is not None:
        has_rows = (evidence.cells.count * evidence.whole[:, None]).any(axis=(1, 2))
        text = (
            "a Brier score or calibration slope of so sure or so few scores would count the errors"
        )
        yield from at(has_rows & ~fits.any(axis=(1, 2)), f"{text} (hide-below)")
    absent = is_empty & ~evidence.hidden.any(axis=2) & ~is_empty.all(axis=1, keepdims=True)
    if gaps := [f"{subject.cases(label)} at {subject.site(k)}" for k, label in np.argwhere(absent)]:
        yield f"There are no {joined(gaps, 4)}, so figures that need them are empty."
