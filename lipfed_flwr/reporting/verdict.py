"""A sweep in plain words. It never gives a discrepancy without accuracy and worst subgroup."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from lipfed_flwr.core.errors import clients_named, listing
from lipfed_flwr.core.text import is_missing, number, percent
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Estimate
from lipfed_flwr.reporting import words
from lipfed_flwr.reporting.comparison import Difference, Variant, are_crowds, missing_from, obstacle
from lipfed_flwr.reporting.document import Table
from lipfed_flwr.reporting.run import VALIDATION_NOTE, privacy_text
from lipfed_flwr.reporting.sites.limits import POOLED_NOTE, not_judged
from lipfed_flwr.reporting.sites.pictures import findings_table
from lipfed_flwr.reporting.words import counted, paragraphs, points

_ONE_SEED = (
    "One seed shows the luck of the test rows but not that of training, so add seeds before you call "
    "a method better."
)


def verdict(start: Variant, paired: Sequence[Difference]) -> list[str]:
    """Return what the methods changed in one condition, and then what they started from."""
    parts = [_worst_raised(paired), _crowd(start)]
    if not start.is_crowd:
        has_gaps = not is_missing(start.estimate("subgroup_discrepancy").mean)
        parts = [_gaps(paired if has_gaps else []), _calibration(start, paired), _figures(start)]
    parts[0] = chain(parts[0], [_ONE_SEED] if any(each.seeds == 1 for each in paired) else [])
    # That no change is clear says little if much was not judged.
    is_clear = any(min(each.p_value, each.worst_p_value) < SIGNIFICANCE for each in paired)
    parts.insert(0 if paired and not is_clear else len(parts), not_judged(start.subjects[0]))
    return paragraphs(*parts)


def narrowest(variants: Sequence[Variant]) -> Iterator[str]:
    """Without FedAvg nothing is tested, so only describe the method with the least gap."""
    gaps = np.array([each.values["subgroup_discrepancy"].mean() for each in variants])
    if np.isfinite(gaps).sum() > 1 and not are_crowds(variants):
        best = variants[int(np.nanargmin(gaps))]
        means = best.values.mean()
        yield (
            f"{best.name} has the lowest subgroup discrepancy, {number(np.nanmin(gaps))}, with an "
            f"accuracy of {percent(means['accuracy'])} and {percent(means['worst_subgroup_tpr'])} in "
            "the worst subgroup. That could be chance, since methods are tested only against fedavg."
        )


def _figures(start: Variant) -> Iterator[str]:
    means, cells, names = start.values.mean(), start.subgroups, start.subjects[0].names
    yield f"With {start.name}, accuracy is {percent(means['accuracy'])}."
    if is_missing(means["subgroup_discrepancy"]):
        few = f"no group has {start.first.evidence.min_size} test cases at each of two sites"
        yield f"Nothing could be judged about the methods' gaps between sites: {few}."
        if len(start.first.task.clients) > 1:
            yield "Merge sites or groups, use folds, or lower min-subgroup-size and hide-below."
        return

    def name(row: int) -> str:
        return f"{names.cases(cells['group'][row])} at {names.site(cells['client'][row])}"

    gap = number(means["subgroup_discrepancy"])
    floor = words.floor_text(means["sampling_floor"], start.first.evidence)
    yield f"Its subgroup discrepancy is {gap}, where sampling alone would give {floor}."
    kind = "subgroup on average over the seeds" if len(start.runs) > 1 else "subgroup"
    yield words.worst_text(kind, name, *(cells[c].to_numpy() for c in ("tpr", "size", "judged")))


def _crowd(start: Variant) -> Iterator[str]:
    differing, means = sum(each.analysis.has_spread for each in start.subjects), start.values.mean()
    yield (
        f"With {start.name}, accuracy is {percent(means['accuracy'])} on average over "
        f"{len(start.first.task.clients):,} sites, many too small to judge alone. Beyond chance their "
        f"accuracies have a standard deviation of {points(means['accuracy_spread'])} points, and they "
        f"clearly differ in {differing} of {counted(len(start.runs), 'run')}."
    )
    yield words.worst_tenth_text(dict(means))


def _gaps(paired: Sequence[Difference]) -> Iterator[str]:
    if unmeasured := [each.variant.name for each in paired if is_missing(each.discrepancy.mean)]:
        yield f"Could not be judged, for lack of a discrepancy: {listing(unmeasured)}."
    paired = [each for each in paired if not is_missing(each.discrepancy.mean)]
    lower = [each for each in paired if each.discrepancy.mean < 0]
    helped = [each for each in lower if each.levels_down != "only"]
    if best := min(helped, key=lambda each: each.discrepancy.mean, default=None):
        yield from _gap_lowered(best, " most" * (len(paired) > 1))
    elif paired:
        yield f"No method lowered the subgroup discrepancy{' by raising those served worse' * bool(lower)}."
    yield from _worst_raised(paired, told=best)
    if flagged := [each.variant.name for each in lower if each.levels_down == "only"]:
        yield (
            "Lowered the discrepancy only by making the better subgroups worse, which helps nobody: "
            f"{listing(flagged, most=20)}."
        )


def _gap_lowered(best: Difference, most: str) -> Iterator[str]:
    change = best.to_tell("subgroup_discrepancy")
    low, high = change.clipped()
    shared = [run for seed, run in best.baseline.runs.items() if seed in best.variant.runs]
    before = np.nanmean([run.metrics["subgroup_discrepancy"] for run in shared])
    fall = f"{-change.mean / before:.0%}, or {number(-change.mean)}"
    fall += f" (95% interval {number(-high)} to {number(-low)}, {counted(change.n, 'seed')})"
    did = f"narrowed the gap between sites{most}" if high < 0 else "did not clearly narrow the gap"
    yield (
        f"Against {best.baseline.name}, {best.variant.name} {did}: the "
        f"subgroup discrepancy fell by {fall}{_against_chance(change, best.p_value)}."
    )
    yield f"The worst subgroup changed by {_worst_and_accuracy(best)}"
    if best.levels_down == "mostly":
        yield "Most of the narrowing came from better subgroups getting worse."
    if best.lower_end < best.upper_end:
        yield "Only the median gap narrowed: the mean gap over the groups grew."


def _worst_raised(paired: Sequence[Difference], told: Difference | None = None) -> Iterator[str]:
    paired = [each for each in paired if not is_missing(each.worst.mean)]
    raised = [each for each in paired if round(100 * each.worst.mean, 1) > 0]
    best = max(raised, key=lambda each: each.worst.mean, default=None)
    whom = "the worst tenth of the sites" if paired and paired[0].is_crowd else "the worst subgroup"
    if paired and not (best or told):
        yield f"No method raised {whom}."
    elif best and best is not told:
        most = " most" * (len(paired) > 1)
        yield f"{best.variant.name} raised {whom}{most}, by {_worst_and_accuracy(best)}"


def _worst_and_accuracy(each: Difference) -> str:
    worst, accuracy = (_points(each.to_tell(metric)) for metric in (each.worst_metric, "accuracy"))
    return (
        f"{worst}{_against_chance(each.worst, each.worst_p_value)}. Accuracy changed by {accuracy}."
    )


def _points(change: Estimate) -> str:
    mean, low, high = (f"{100 * x:+z.1f}" for x in (change.mean, *change.clipped()))
    return f"{mean} points (95% interval {low} to {high})"


def _against_chance(change: Estimate, p_value: float) -> str:
    if change.n < 2:
        return ""
    return ", which " + (
        "is more than chance" if p_value < SIGNIFICANCE else "could still be chance"
    )


def _calibration(start: Variant, paired: Sequence[Difference]) -> Iterator[str]:
    """Right risks can leave a gap in the rates, so tell which method's suit the sites best."""
    if not paired or not any(each.analysis.miscalibrated for each in start.subjects):
        return
    ranges = {}
    for variant in (start, *(each.variant for each in paired)):
        seeds = (subject.analysis.by_client for subject in variant.subjects)
        means = pd.DataFrame([f["observed_over_expected"].value for f in s] for s in seeds).mean()
        ranges[variant.name] = means.min(), means.max()
    best = min(ranges, key=lambda name: max(abs(end - 1) for end in ranges[name]))
    if best != start.name:
        ours, theirs = ("{:.2f} to {:.2f}".format(*ranges[name]) for name in (best, start.name))
        yield (
            f"The probabilities of {best} come closest to what happened at each site. The cases seen "
            f"over those predicted, which should be 1, run from {ours}, against {theirs} with {start.name}."
        )


def findings_over_seeds(variant: Variant) -> str | Table:
    """Each run's findings stand alone, so say in how many of the runs each was made."""
    first, *others = variant.subjects
    if not (others or variant.is_crowd) and (table := findings_table(first.summary, first.names)):
        return replace(table, caption=f"The findings under {variant.name}. {table.caption}")
    times: Counter[str] = Counter()
    causes = defaultdict[str, set[str]](set)
    for subject in variant.subjects:
        analysis, names = subject.analysis, []
        for found, cause in analysis.causes.items():
            names.append(subject.site(found.client))
            causes[names[-1]].add(cause.name)
        names += ["Some of the small sites"] * analysis.has_spread
        names += map(subject.compared, analysis.findings.in_categories)
        times.update(set(names))
    if not times:
        return (
            f"No run of {variant.name} found a gap beyond chance in what it could judge. Each run's "
            "own report says how large a gap it could have missed."
        )
    names = sorted(times, key=lambda name: (-times[name], name))
    columns = {
        "Served worse": names,
        "Causes found": [", ".join(sorted(causes[name] - {"unclear"})) for name in names],
        "In runs": [f"{times[name]} of {len(variant.runs)}" for name in names],
    }
    if not any(columns["Causes found"]):
        del columns["Causes found"]
    caption = f"Who is served worse under {variant.name} by more than chance, and in how many runs."
    return Table.of(caption, columns, name_columns=len(columns) - 1, most_in_terminal=5)


def caveats(variants: Sequence[Variant]) -> Iterator[str]:
    """Yield what must be said wherever these variants' figures appear."""
    runs = [run for variant in variants for run in variant.runs.values()]
    yield from filter(None, [obstacle(variants)])
    if not are_crowds(variants):
        if small := max((run.counts.too_small for run in runs), default=0):
            yield (
                f"Subgroups that are too small to judge, up to {small} a run, are left out of the "
                "discrepancies and the worst subgroup."
            )
        if hidden := max((int(run.evidence.hidden.sum()) for run in runs), default=0):
            yield f"Some subgroups are empty or hidden (hide-below): up to {hidden} a run."
        lacking = ((r, np.flatnonzero(r.evidence.answered & (r.counts.sizes == 0))) for r in runs)
        if few := dict.fromkeys(run.task.clients[k] for run, sites in lacking for k in sites):
            yield (
                "Accuracy and the worst client leave out a site wherever it has too few people of a "
                f"label to report: {listing(few)}."
            )
    elif any(run.evidence.tally.small is not None for run in runs):
        yield POOLED_NOTE
    if any(variant.first.setting("folds") for variant in variants):
        yield (
            "With folds, each seed's figures come from the added counts of its folds, in which every "
            "example is scored once, by a model that did not train on it."
        )
    if missing := missing_from(variants):
        yield (
            f"Some runs trained or were scored without {clients_named(missing)}. "
            "Their figures may cover fewer sites."
        )
    private = [run.summary for run in runs if run.summary.get("privacy")]
    private.sort(key=lambda summary: summary["dp_epsilon_spent"])
    for most in {bool(each["privacy"].get("epsilon_model")): each for each in private}.values():
        yield f"The private run that spent most: {privacy_text(most)} Runs on the same records add up."
    if any(run.summary["evaluated_on"] == "validation" for run in runs):
        yield VALIDATION_NOTE
