"""The answer in plain words. It never gives a discrepancy without accuracy and worst subgroup."""

from collections import Counter

import numpy as np

from lipfed_flwr.config import catalog
from lipfed_flwr.config.split import can_show_no_gap, shares_test
from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.text import is_missing, number, percent
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Estimate
from lipfed_flwr.reporting.comparison import (
    BASELINE,
    VALIDATION_NOTE,
    AnySweep,
    Difference,
    Variant,
    caveats,
    distinct,
)
from lipfed_flwr.reporting.decisions import decision_lines
from lipfed_flwr.reporting.disclosures import absences, privacy_statement, round_kept
from lipfed_flwr.reporting.joining import ALONE, joining_verdict, site_gains
from lipfed_flwr.reporting.sites.answer import Answer
from lipfed_flwr.reporting.sites.terms import Terms, worst_sentence
from lipfed_flwr.reporting.tuning import tuning_verdict
from lipfed_flwr.storage.stored_run import StoredRun


def terms_of(run: StoredRun) -> Terms:
    return Terms(run.evidence.layout, *map(run.setting, ("label", "client_column", "positive")))


def answer_of(run: StoredRun) -> Answer:
    return Answer(run.analysis, terms_of(run), run.summary["site_warnings"])


def run_verdict(run: StoredRun) -> list[str]:
    summary = run.summary
    lines = [*absences(summary, len(run.task.clients)), *_findings(run), *decision_lines(run)]
    return lines + round_kept(summary) + privacy_statement(summary)


def _findings(run: StoredRun) -> list[str]:
    if run.status == "failed":
        return [f"This run failed, so it has no result. {run.summary['error']}"]
    if run.status != "completed":
        done = f"{run.summary['rounds_completed']} of {run.settings['rounds']} rounds"
        return [f"This run has no result: it was stopped after {done}, or is still going."]
    lines = [*answer_of(run).opening(), f"{_accuracy(run)} {_discrepancy(run)}"]
    if can_show_no_gap(run.settings, run.task) and not run.summary.get("site_models"):
        lines.insert(0, "No gap between sites can show in this run: all score the same data.")
    return [*lines, VALIDATION_NOTE] if run.summary["evaluated_on"] == "validation" else lines


def _accuracy(run: StoredRun) -> str:
    metrics, counts, terms = run.metrics, run.counts, terms_of(run)
    text = (
        f"Accuracy is {percent(metrics['accuracy'])} on average over the sites, and "
        f"{percent(metrics['worst_client_accuracy'])} at the worst one, "
        f"{terms.site(int(np.nanargmin(counts.client_accuracy)))}."
    )
    sizes = counts.count.sum(axis=1)
    if tiny := [terms.site(k) for k, size in enumerate(sizes) if 0 < size < counts.min_size]:
        text += f" That includes sites with under {counts.min_size} cases: {listing(tiny)}."
    return text


def _discrepancy(run: StoredRun) -> str:
    discrepancy = run.metrics["subgroup_discrepancy"]
    if is_missing(discrepancy):
        return "There is no subgroup discrepancy: no group can be judged at two sites."
    text = (
        f"The subgroup discrepancy, a typical group's gap between its best and worst site, is "
        f"{number(discrepancy)}. Sampling alone would give about "
        f"{number(run.summary['sampling_floor'])}."
    )
    if shares_test(run.settings, run.task) and not run.analysis.findings.at_clients:
        text += " The sites share their test data, which makes that and the findings cautious."
    return text


def sweep_verdict(sweep: AnySweep) -> list[str]:
    lines = []
    if failures := sweep.failures:
        total = len(sweep.layout.trained_slots())
        lines.append(
            f"{len(failures)} of {total} runs did not complete, and are in none of the figures: "
            f"{listing(failures, most=5)}."
        )
    # Conditions that share their FedAvg runs are told together.
    for start in distinct(_start(sweep, variant) for variant in sweep.variants):
        paired = [each for each in distinct(sweep.paired) if each.baseline.name == start.name]
        lines += _condition_verdict(start, paired)
    lines += tuning_verdict(sweep.tuning, sweep.layout) + _own_settings(sweep)
    if sweep.variants:
        lines += joining_verdict(site_gains(sweep.variants))
        if len(sweep.layout.seeds) == 1:
            lines.append("There is one seed, so there is no interval over seeds. Add more seeds.")
        if BASELINE not in sweep.layout.methods:
            lines.append(f"Add {BASELINE} to the methods to see how far each one differs from it.")
        is_public = catalog.DATASETS[sweep.variants[0].first.settings["dataset"]].is_public
        if not (is_public or ALONE in sweep.layout.methods):
            lines.append(f"Add {ALONE} to the methods to see whether joining helped each site.")
        lines += caveats(sweep.variants)
    return lines


def _own_settings(sweep: AnySweep) -> list[str]:
    each = [
        f"{method} has {', '.join(f'{name}={value}' for name, value in values.items())}"
        for method, values in sweep.layout.method_settings.items()
    ]
    return [f"The methods' settings differ: {'; '.join(each)}."] if each else []


def _start(sweep: AnySweep, variant: Variant) -> Variant:
    """Return FedAvg in this variant's condition, or else the first method."""
    alike = [other for other in sweep.variants if other.varied == variant.varied]
    return next((other for other in alike if other.method == BASELINE), alike[0])


def _condition_verdict(start: Variant, paired: list[Difference]) -> list[str]:
    lines = [
        f"With {start.name}, accuracy is {percent(start.estimate('accuracy').mean)} and the "
        f"subgroup discrepancy is {number(start.estimate('subgroup_discrepancy').mean)}, where "
        f"sampling alone would give about {number(start.estimate('sampling_floor').mean)}. "
        + _worst_subgroup(start),
        _sweep_findings(start),
    ]
    lower = [difference for difference in paired if difference.discrepancy.mean < 0]
    helped = [difference for difference in lower if difference.levels_down != "only"]
    if helped:
        best = min(helped, key=lambda difference: difference.discrepancy.mean)
        lines.append(_what_helped(best, others=len(paired) - 1))
    elif paired:
        how = " by raising the subgroups that are served worse" if lower else ""
        lines.append(f"No method lowered the subgroup discrepancy{how}.")
    if paired:
        lines.append(_what_raised_the_worst(paired))
    if flagged := [each.variant.name for each in lower if each.levels_down == "only"]:
        lines.append(
            "Lowered the discrepancy only by making the better subgroups worse, which helps nobody: "
            f"{listing(flagged, most=20)}."
        )
    return lines


def _worst_subgroup(variant: Variant) -> str:
    cells, terms = variant.subgroups, terms_of(variant.first)
    if not cells["judged"].any():
        return "No subgroup is large enough to judge."
    worst, layout = cells.loc[cells.loc[cells["judged"], "tpr"].idxmin()], terms.layout
    place = f"group {worst['group']} at {worst['client']}"
    if worst["group"] in layout.groups and worst["client"] in layout.clients:
        cases = terms.cases(*divmod(layout.groups.index(worst["group"]), layout.shape[2]))
        place = f"{cases} at {terms.site(layout.clients.index(worst['client']))}"
    text = worst_sentence(place, worst["tpr"], *variant.worst_interval)
    if len(variant.runs) > 1:
        text += " These are means over the seeds. The tables take each seed's own worst."
    return text


def _sweep_findings(variant: Variant) -> str:
    """Each run's findings stand alone, so say in how many of the runs each was made."""
    times: Counter[str] = Counter()
    for run in variant.runs.values():
        findings, terms = run.analysis.findings, terms_of(run)
        names = [terms.site(found.client) for found in findings.at_clients]
        times.update(dict.fromkeys([*names, *map(terms.compared, findings.in_categories)], 1))
    if not times:
        return (
            f"No run of {variant.name} found a gap beyond chance. Each run's own report says how "
            "large a gap it could have missed."
        )
    each = (f"{name} (in {n} of {len(variant.runs)})" for name, n in times.most_common())
    return f"Runs of {variant.name} found these to be served worse: {listing(each, most=6)}."


def _what_raised_the_worst(paired: list[Difference]) -> str:
    raised = [each for each in paired if round(100 * each.worst.mean, 1) > 0]
    if not raised:
        return "No method raised the worst subgroup."
    best, others = max(raised, key=lambda each: each.worst.mean), len(paired) - 1
    text = f"{best.variant.name} raised the worst subgroup{' most' if others else ''}: by "
    text += f"{_points(best.worst)}. {_against_chance(best.worst, best.worst_p_value, others)}"
    accuracy, best_served = best.changes["accuracy"], Estimate(1, best.upper_end)
    text += f" As for its cost, accuracy changed by {_points(accuracy, '+')}"
    if not is_missing(best.upper_end):
        text += f", and the best-served subgroups by {_points(best_served, '+')}"
    return text + "."


def _points(change: Estimate, sign: str = "") -> str:
    mean, low, high = (f"{100 * x:{sign}z.1f}" for x in (change.mean, change.low, change.high))
    return f"{mean} points (95% interval {low} to {high})" if change.n > 1 else f"{mean} points"


def _against_chance(change: Estimate, p_value: float, others: int) -> str:
    if change.n < 2:
        return "One seed cannot tell whether that is chance."
    text = "That is more than chance" if p_value < SIGNIFICANCE else "That could still be chance"
    return text + (", allowing for the number of comparisons." if others else ".")


def _what_helped(best: Difference, others: int) -> str:
    change = best.discrepancy
    shared = [run for seed, run in best.baseline.runs.items() if seed in best.variant.runs]
    before = np.nanmean([run.metrics["subgroup_discrepancy"] for run in shared])
    text = (
        f"{best.variant.name} lowered the discrepancy{' most' if others else ''}: by "
        f"{number(-change.mean)}, or {-change.mean / before:.0%}"
    )
    if change.n > 1:
        text += f" (95% interval {number(-change.high)} to {number(-change.low)}, {change.n} seeds)"
    text += f". {_against_chance(change, best.p_value, others)}"
    accuracy, worst = _moved(best.changes["accuracy"]), _moved(best.worst)
    text += f" Accuracy {accuracy}, and the worst subgroup {worst}."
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
