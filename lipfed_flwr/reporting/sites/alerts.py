"""What comes before any finding: reversed sites, a fall since the run, and what was not judged."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.reporting.sites.terms import Terms, joined

_NAMES = {
    "auc": "AUC",
    "balanced_accuracy": "balanced accuracy",
    "observed_over_expected": "calibration",
    "filled": "share of filled cells",
}
_MOST_FALLS, _ABSENT = 4, ("lost-site", "absent-site")


def reversed_sites(analysis: Analysis, summary: Mapping[str, Any]) -> list[int]:
    """A model that has learnt a site's reversal hides it, so the checks on the data count too."""
    named = {p["site"] for p in summary["problems"] if p["code"].startswith("reversed-")}
    clients = enumerate(analysis.layout.clients)
    return [k for k, name in clients if name in named or k in analysis.reversed]


def reversal(analysis: Analysis, terms: Terms, sites: list[int]) -> list[str]:
    if figure := analysis.reversed.get(None):
        return [f"The model does clearly worse than guessing ({figure}), as if it were reversed."]
    if not sites:
        return []
    figures = {k: f" ({figure})" for k, figure in analysis.reversed.items()}
    lines = [
        f"The labels or the model's outputs look reversed at "
        f"{joined([terms.site(k) + figures.get(k, '') for k in sites])}: what goes with one label "
        "elsewhere goes with another there. Check how they are coded before you rely on any figure."
    ]
    if not figures.keys() >= {*sites}:
        lines.append("A good figure there only means that the model has learnt the reversal.")
    return lines


def falls(summary: Mapping[str, Any], terms: Terms) -> list[str]:
    """A site's fall is told unless the same figure fell over all the data."""
    found, lines = summary.get("falls", []), []
    overall = {(fall["metric"], fall["column"]) for fall in found if not fall["client"]}
    found = [f for f in found if not f["client"] or (f["metric"], f["column"]) not in overall]
    for fall in found[:_MOST_FALLS]:
        metric, client = fall["metric"], fall["client"]
        form = ".2f" if metric in ("auc", "observed_over_expected") else ".0%"
        what = f"The {_NAMES[metric]}" + (f" in '{fall['column']}'" if fall["column"] else "")
        where = f" at {terms.site(terms.layout.clients.index(client))}" if client else ""
        how = "got worse: observed over expected went" if "observed" in metric else "fell"
        lines.append(f"{what}{where} {how} from {fall['before']:{form}} to {fall['now']:{form}}.")
    if lines:
        lines.insert(0, "This data shows a clear fall from the run's own figures.")
    if rest := len(found[_MOST_FALLS:]):
        lines.append(f"summary.json lists {rest} more.")
    if lacking := [_NAMES[metric] for metric in summary.get("not_compared", ())]:
        lines.append(f"A fall could go unseen, as the run has no comparable {joined(lacking)}.")
    if any(problem["code"] == "trained-on" for problem in summary["problems"]):
        lines.insert(0, "The model was trained on this data, so these figures flatter it.")
    return lines


def not_judged(analysis: Analysis, terms: Terms, summary: Mapping[str, Any]) -> list[str]:
    evidence, findings, lines = analysis.evidence, analysis.findings, []
    absent = [p["site"] for p in summary["problems"] if p["code"] in _ABSENT and p["site"]]
    if absent := [*absent, *(summary.get("missing_clients", ()) if "round" in summary else ())]:
        lines.append(f"In no figure, and perhaps served worse than any here: {joined(absent)}.")
    unseen = np.flatnonzero(~analysis.overall.by_label.count.any(axis=0))
    if evidence.fewest and len(unseen):
        lines.append(
            f"No site has enough {joined([*map(terms.cases, unseen.tolist())])} to report (hide-below). "
            "The model may miss all of them, and no figure here would show it."
        )
    if analysis.crowd:
        return lines
    sites = int(evidence.answered.sum())
    labels: dict[int, list[int]] = {}
    for client, label in findings.not_judged:
        labels.setdefault(client, []).append(label)
    every = (evidence.hidden | (evidence.cells.count > 0)).any(axis=(0, 2)).sum()
    whole = [client for client, own in labels.items() if len(own) == every]
    if len(whole) == sites or not every:
        few = f"no label has {evidence.min_size} cases both at one site and elsewhere"
        reason = "there is only one" if sites == 1 and not evidence.reference else few
        lines.append(f"Sites could not be judged against each other: {reason}.")
    elif labels:
        names = [terms.site(client) for client in whole]
        parts = ((k, label) for k, own in labels.items() if k not in whole for label in own)
        names += (f"{terms.cases(label)} at {terms.site(k)}" for k, label in parts)
        lines.append(f"These could not be judged, for too few cases to compare: {joined(names)}.")
    if findings.unmatched:
        columns = joined([*analysis.layout.attributes])
        lines.append(
            f"{joined([*map(terms.site, findings.unmatched)])} could not be judged by {columns}, "
            "having values that are rare, or that the other sites lack. Whole labels are compared there."
        )
    if small := evidence.counts.too_small:
        lines.append(
            f"Too small to judge: {small} of {(evidence.tally.count > 0).sum()} subgroups, with fewer "
            f"than {evidence.min_size} cases (min-subgroup-size). They cannot be a finding or the "
            "worst subgroup, and are left out of the discrepancies."
        )
    return lines
