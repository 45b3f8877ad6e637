"""The answer in plain words. It never gives a discrepancy without accuracy and worst subgroup."""

import numpy as np
import pandas as pd

from lipfed_flwr.config import catalog
from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.text import is_missing, number, percent
from lipfed_flwr.metrics.intervals import Estimate
from lipfed_flwr.reporting.comparison import (
    BASELINE,
    SIGNIFICANCE,
    VALIDATION_NOTE,
    AnySweep,
    Difference,
    Variant,
    caveats,
)
from lipfed_flwr.reporting.disclosures import absences, privacy_statement
from lipfed_flwr.storage.stored_run import StoredRun


def run_verdict(run: StoredRun) -> list[str]:
    summary = run.summary
    return [*absences(summary, len(run.task.clients)), *_findings(run), *privacy_statement(summary)]


def _findings(run: StoredRun) -> list[str]:
    if run.status == "failed":
        return [f"This run failed, so it has no result. {run.summary['error']}"]
    if run.status != "completed":
        done = f"{run.summary['rounds_completed']} of {run.settings['rounds']} rounds"
        return [f"This run has no result: it was stopped after {done}, or is still going."]

    metrics = run.metrics
    worst_client = run.task.clients[np.nanargmin(run.counts.client_accuracy)]
    lines = [
        _worst_subgroup(run.subgroups),
        f"Accuracy is {percent(metrics['accuracy'])} on average over the clients, and "
        f"{percent(metrics['worst_client_accuracy'])} at the worst one, client {worst_client}.",
        _discrepancy(run),
    ]
    if small := run.counts.too_small:
        lines.append(
            f"Too small to judge, and left out of the discrepancy and the worst subgroup: {small} of "
            f"{(run.counts.count > 0).sum()} subgroups, with fewer than {run.counts.min_size} "
            "examples to score (min-subgroup-size)."
        )
    sizes = zip(run.task.clients, run.counts.count.sum(axis=1), strict=True)
    if tiny := [client for client, size in sizes if 0 < size < run.counts.min_size]:
        lines.append(
            f"Accuracy counts every client alike, also these with under {run.counts.min_size} "
            f"examples to score: {listing(tiny)}."
        )
    return [*lines, VALIDATION_NOTE] if run.summary["evaluated_on"] == "validation" else lines


def _worst_subgroup(subgroups: pd.DataFrame) -> str:
    judged = subgroups[subgroups["judged"]].sort_values("tpr", kind="stable")
    if judged.empty:
        return "No subgroup is large enough to judge."
    worst = judged.iloc[0]
    best = judged[judged["group"] == worst["group"]].iloc[-1]
    text = (
        f"The worst subgroup is group {worst['group']} at client {worst['client']}: the model gets "
        f"{percent(worst['tpr'])} of it right (95% interval {percent(worst['low'])} to "
        f"{percent(worst['high'])})."
    )
    if best["tpr"] > worst["tpr"]:
        text += f" For the same group at client {best['client']} it gets {percent(best['tpr'])}."
    return text


def _discrepancy(run: StoredRun) -> str:
    discrepancy = run.metrics["subgroup_discrepancy"]
    if is_missing(discrepancy):
        return "There is no subgroup discrepancy: no group can be judged at two clients."
    by_chance = discrepancy <= np.quantile(run.counts.fair_discrepancies(), 1 - SIGNIFICANCE)
    conclusion = "this could be chance" if by_chance else "the gap is more than chance"
    is_dealt = "partition" in catalog.DATASETS[run.settings["dataset"]].takes
    if by_chance and is_dealt and not run.settings.get("divide-test"):
        conclusion += (
            ". The clients share their test images, though, which makes that floor too high"
        )
    return (
        f"The subgroup discrepancy, a typical group's gap between its best and worst client, is "
        f"{number(discrepancy)}. Sampling alone would give about "
        f"{number(run.summary['sampling_floor'])}, so {conclusion}."
    )


def sweep_verdict(sweep: AnySweep) -> list[str]:
    lines = []
    if failures := sweep.failures:
        total = len(sweep.comparison)
        lines.append(
            f"{len(failures)} of {total} runs did not complete, and are in none of the figures: "
            f"{listing(failures, most=5)}."
        )
    for varied in sweep.layout.conditions:
        if variants := [variant for variant in sweep.variants if variant.varied == varied]:
            paired = [
                difference for difference in sweep.paired if difference.variant.varied == varied
            ]
            lines += _condition_verdict(variants, paired)
    if sweep.variants:
        if len(sweep.layout.seeds) == 1:
            lines.append("There is one seed, so there is no interval over seeds. Add more seeds.")
        if BASELINE not in sweep.layout.methods:
            lines.append(f"Add {BASELINE} to the methods to see how far each one differs from it.")
        lines += caveats(sweep.variants)
    return lines


def _condition_verdict(variants: list[Variant], paired: list[Difference]) -> list[str]:
    start = next((variant for variant in variants if variant.method == BASELINE), variants[0])
    lines = [
        f"With {start.name}, accuracy is {percent(start.estimate('accuracy').mean)} and the "
        f"subgroup discrepancy is {number(start.estimate('subgroup_discrepancy').mean)}, where "
        f"sampling alone would give about {number(start.estimate('sampling_floor').mean)}. "
        + _worst_subgroup(start.subgroups).replace(" (95% interval n/a to n/a)", "")
    ]
    if len(start.runs) > 1:
        lines[0] += " These are means over the seeds. The tables take each seed's own worst."
    lower = [difference for difference in paired if difference.discrepancy.mean < 0]
    helped = [difference for difference in lower if difference.levels_down != "only"]
    if helped:
        best = min(helped, key=lambda difference: difference.discrepancy.mean)
        lines.append(_what_helped(best, start, others=len(paired) - 1))
    elif paired:
        how = " by raising the subgroups that are served worse" if lower else ""
        lines.append(f"No method lowered the subgroup discrepancy{how}.")
    if flagged := [
        difference.variant.name for difference in lower if difference.levels_down == "only"
    ]:
        lines.append(
            "Lowered the discrepancy only by making the better subgroups worse, which helps nobody: "
            f"{listing(flagged, most=20)}."
        )
    return lines


def _what_helped(best: Difference, baseline: Variant, others: int) -> str:
    change = best.discrepancy
    before = np.nanmean(
        [
            run.metrics["subgroup_discrepancy"]
            for s, run in baseline.runs.items()
            if s in best.variant.runs
        ]
    )
    text = (
        f"{best.variant.name} lowered the discrepancy{' most' if others else ''}: by "
        f"{number(-change.mean)}, or {-change.mean / before:.0%}"
    )
    if change.n < 2:
        text += ". One seed cannot tell whether that is chance."
    else:
        text += (
            f" (95% interval {number(-change.high)} to {number(-change.low)}, {change.n} seeds)."
        )
        is_clear = best.p_value < SIGNIFICANCE
        text += " That is more than chance" if is_clear else " That could still be chance"
        text += ", allowing for the number of comparisons." if others else "."
    text += (
        f" Accuracy {_moved(best.changes['accuracy'])}, and the worst subgroup "
        f"{_moved(best.changes['worst_subgroup_tpr'])}."
    )
    if best.levels_down == "mostly":
        text += " Most of the narrowing came from better subgroups getting worse."
    if best.lower_end < best.upper_end:
        text += " Only the median gap narrowed: the mean gap over the groups grew."
    return text


def _moved(change: Estimate) -> str:
    points = round(100 * change.mean, 1)
    if not points:
        return "did not move"
    return f"{'rose' if points > 0 else 'fell'} by {abs(points)} points"
