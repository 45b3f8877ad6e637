"""A sweep in plain words. It never gives a discrepancy without accuracy and worst subgroup."""

from collections import Counter, defaultdict

import numpy as np

from lipfed_flwr.config import catalog
from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.text import is_missing, number, percent
from lipfed_flwr.metrics.intervals import SIGNIFICANCE, Estimate, worst_interval
from lipfed_flwr.reporting.comparison import (
    BASELINE,
    AnySweep,
    Difference,
    Variant,
    caveats,
    difference,
    distinct,
    obstacle,
    paired_with,
)
from lipfed_flwr.reporting.joining import ALONE, Gain, joining_table, joining_verdict, site_gains
from lipfed_flwr.reporting.overview import Overview
from lipfed_flwr.reporting.run_overview import terms_of
from lipfed_flwr.reporting.sites.alerts import not_judged
from lipfed_flwr.reporting.sites.crowd import worst_tenth
from lipfed_flwr.reporting.sites.terms import counted, points, worst_sentence
from lipfed_flwr.reporting.tables import (
    differences_table,
    fairness_table,
    held_out_means,
    summary_table,
)
from lipfed_flwr.reporting.tuning import assigned, trials_table, tuning_verdict


def sweep_overview(sweep: AnySweep, *notices: str) -> Overview:
    datasets = dict.fromkeys(table["dataset"] for table in sweep.layout.settings.values())
    tables = {
        "Results": summary_table(sweep.tested),
        "Differences from FedAvg": differences_table(sweep.paired),
        "Other measures of fairness": fairness_table(sweep.tested),
        "Held-out sites": held_out_means(sweep.variants),
        "Did joining help each site?": joining_table(gains := site_gains(sweep.tested)),
        "What tuning chose": trials_table(sweep.tuning, only_chosen=True),
    }
    title = f"Comparison on {listing(datasets)}"
    warnings = [*_warnings(sweep), *_mismatches(sweep), *notices]
    return Overview(title, _verdict(sweep, gains), warnings, tables=tables)


def _warnings(sweep: AnySweep) -> list[str]:
    """Return each warning and failure once, with the runs that it concerns."""
    concerned = defaultdict(list)
    trained = {slot.folder.as_posix() for slot in sweep.layout.trained_slots()}
    runs = {name: run for name, run in sweep.runs.items() if name in trained}
    for name, run in runs.items():
        for warning in run.summary["warnings"]:
            concerned[warning].append(name)
        if run.status == "failed":
            concerned[run.summary["error"]].append(name)
    return [
        text if len(names) == len(runs) else f"{listing(names, most=4)}: {text}"
        for text, names in concerned.items()
    ]


def _mismatches(sweep: AnySweep) -> list[str]:
    """A sweep that was continued later may pair runs that are not alike."""
    seen: dict[tuple[str, object], set[str]] = defaultdict(set)
    for variant in sweep.variants:
        for seed, run in variant.runs.items():
            seen["software versions", None].add(str(run.summary["versions"]))
            seen["devices", str(variant.varied)].add(str(run.summary["device"]))
            data = f"{run.task!r}{run.counts.count.tolist()}"
            seen["data", (str(variant.varied), seed)].add(data)
    differing = dict.fromkeys(what for (what, _), values in seen.items() if len(values) > 1)
    return [
        f"The runs differ in their {what}. Repeat the sweep in a new folder." for what in differing
    ]


def _verdict(sweep: AnySweep, gains: list[Gain]) -> list[str]:
    lines = [blocked] if (blocked := obstacle(sweep.variants)) else []
    if failures := sweep.failures:
        total = len(sweep.layout.trained_slots())
        lines.append(
            f"{len(failures)} of {total} runs did not complete, and are in none of the figures: "
            f"{listing(failures, most=5)}."
        )
    if any(variant.first.task.turns for variant in sweep.variants):
        lines.append("Each site was left out in turn, and scored by a model trained on the others.")
    if sweep.tested != sweep.variants:
        lines.append(
            "With test-fraction = 0, only the held-out sites were tested. See their table."
        )
    # Conditions that share their FedAvg runs are told together.
    for start in distinct(_start(sweep, variant) for variant in sweep.tested):
        paired = [each for each in distinct(sweep.paired) if each.baseline.name == start.name]
        lines += [] if blocked else _condition_verdict(start, paired)
    lines += tuning_verdict(sweep.tuning, sweep.layout) if sweep.tuning and not blocked else []
    if own := [f"{m} has {assigned(values)}" for m, values in sweep.layout.method_settings.items()]:
        lines.append(f"The methods' settings differ: {'; '.join(own)}.")
    if sweep.variants:
        lines += [] if blocked else [*_against_alone(sweep), *joining_verdict(gains)]
        if len(sweep.layout.seeds) == 1:
            lines.append("There is one seed, so there is no interval over seeds. Add more seeds.")
        if BASELINE not in sweep.layout.methods:
            lines.append(f"Add {BASELINE} to the methods to see how far each one differs from it.")
        run = sweep.variants[0].first
        is_public = catalog.DATASETS[run.settings["dataset"]].is_public
        if not (is_public or run.held_out or ALONE in sweep.layout.methods):
            lines.append(f"Add {ALONE} to the methods to see whether joining helped each site.")
        lines += caveats(sweep.variants)
    return list(dict.fromkeys(lines))


def _against_alone(sweep: AnySweep) -> list[str]:
    """Small sites cannot be told one by one whether joining helped."""
    found = (difference(*pair) for pair in paired_with(ALONE, sweep.tested) if pair[0].is_crowd)
    return [
        f"Against training alone, {each.variant.name} changed the average site's accuracy by "
        f"{_points(each.changes['accuracy'], '+')}."
        for each in distinct(found)
    ]


def _start(sweep: AnySweep, variant: Variant) -> Variant:
    """Return FedAvg in this variant's condition, or else the first method."""
    alike = [other for other in sweep.variants if other.varied == variant.varied]
    return next((other for other in alike if other.method == BASELINE), alike[0])


def _condition_verdict(start: Variant, paired: list[Difference]) -> list[str]:
    run, discrepancy = start.first, start.estimate("subgroup_discrepancy").mean
    lines = [why] if (why := " ".join(not_judged(run.analysis, terms_of(run), run.summary))) else []
    text = f"With {start.name}, accuracy is {percent(start.estimate('accuracy').mean)}"
    if start.is_crowd:
        spread = points(start.estimate("accuracy_spread").mean)
        differing = sum(each.analysis.has_spread for each in start.runs.values())
        text += (
            f" on average over {len(run.task.clients):,} sites, many too small to judge alone. Beyond "
            f"chance their accuracies have a standard deviation of {spread} "
            f"points, and they clearly differ in {differing} of {counted(len(start.runs), 'run')}."
        )
        lines += [
            f"{text} {worst_tenth(dict(start.values.mean()))}",
            _sweep_findings(start),
        ]
        return [*lines, _what_raised_the_worst(paired)] if paired else lines
    if is_missing(discrepancy):
        has_sites = len(run.task.clients) > 1
        advice = " Merge sites or groups, use folds, or lower min-subgroup-size and hide-below."
        return [
            "Nothing could be judged about the methods' gaps between sites: no group has "
            f"{run.evidence.min_size} test cases at each of two sites.{advice if has_sites else ''}",
            f"{text}.",
        ]
    lines += [
        f"{text} and the subgroup discrepancy is {number(discrepancy)}, where sampling alone would "
        f"give about {number(start.estimate('sampling_floor').mean)}. {_worst_subgroup(start)}",
        _sweep_findings(start),
    ]
    if unmeasured := [each.variant.name for each in paired if is_missing(each.discrepancy.mean)]:
        lines.insert(0, f"Could not be judged, for lack of a discrepancy: {listing(unmeasured)}.")
    paired = [each for each in paired if not is_missing(each.discrepancy.mean)]
    lower = [each for each in paired if each.discrepancy.mean < 0]
    helped = [each for each in lower if each.levels_down != "only"]
    if helped:
        best = min(helped, key=lambda each: each.discrepancy.mean)
        lines.append(_what_lowered_the_gap(best, others=len(paired) - 1))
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
    cells, terms = variant.subgroups[variant.subgroups["judged"]], terms_of(variant.first)
    if cells.empty:
        return "No subgroup is large enough to judge."
    worst, layout = cells.iloc[cells["tpr"].argmin()], terms.layout
    place = f"group {worst['group']} at {worst['client']}"
    if worst["group"] in layout.groups and worst["client"] in layout.clients:
        cases = terms.cases(*divmod(layout.groups.index(worst["group"]), layout.shape[2]))
        place = f"{cases} at {terms.site(layout.clients.index(worst['client']))}"
    interval = worst_interval(cells["tpr"].to_numpy(), cells["size"].to_numpy())
    text = worst_sentence(place, worst["tpr"], *interval)
    if len(variant.runs) > 1:
        text += " These are means over the seeds. The tables take each seed's own worst."
    return text


def _sweep_findings(variant: Variant) -> str:
    """Each run's findings stand alone, so say in how many of the runs each was made."""
    times: Counter[str] = Counter()
    for run in variant.runs.values():
        findings, terms = run.analysis.findings, terms_of(run)
        names = [
            terms.site(found.client) + " by its case mix" * (cause.name == "case-mix")
            for found, cause in run.analysis.causes.items()
        ]
        names += ["some of the small sites"] * run.analysis.has_spread
        times.update(dict.fromkeys([*names, *map(terms.compared, findings.in_categories)], 1))
    if not times:
        return (
            f"No run of {variant.name} found a gap beyond chance in what it could judge. Each run's "
            "own report says how large a gap it could have missed."
        )
    each = (f"{name} (in {n} of {len(variant.runs)})" for name, n in times.most_common())
    return f"Runs of {variant.name} found these to be served worse: {listing(each, most=6)}."


def _what_lowered_the_gap(best: Difference, others: int) -> str:
    change, (low, high) = best.discrepancy, best.discrepancy.clipped()
    shared = [run for seed, run in best.baseline.runs.items() if seed in best.variant.runs]
    before = np.nanmean([run.metrics["subgroup_discrepancy"] for run in shared])
    text = (
        f"{best.variant.name} lowered the discrepancy{' most' if others else ''}: by "
        f"{number(-change.mean)}, or {-change.mean / before:.0%}"
    )
    if change.n > 1:
        text += f" (95% interval {number(-high)} to {number(-low)}, {change.n} seeds)"
    text += f". {_against_chance(change, best.p_value, others)}"
    text += _cost(best, "the worst subgroup", best.worst.mean)
    if best.levels_down == "mostly":
        text += " Most of the narrowing came from better subgroups getting worse."
    if best.lower_end < best.upper_end:
        text += " Only the median gap narrowed: the mean gap over the groups grew."
    return text


def _what_raised_the_worst(paired: list[Difference]) -> str:
    raised = [each for each in paired if round(100 * each.worst.mean, 1) > 0]
    whom = "the worst tenth of the sites" if paired[0].is_crowd else "the worst subgroup"
    if not raised:
        return f"No method raised {whom}."
    best, others = max(raised, key=lambda each: each.worst.mean), len(paired) - 1
    text = f"{best.variant.name} raised {whom}{' most' if others else ''}: by "
    text += f"{_points(best.worst)}. {_against_chance(best.worst, best.worst_p_value, others)}"
    if best.is_crowd:
        return text + _cost(best, "the worst group", best.changes["worst_group_tpr"].mean)
    return text + _cost(best, "the best-served subgroups", best.upper_end)


def _cost(best: Difference, who: str, change: float) -> str:
    also = "" if is_missing(change) else f", and {who} by {100 * change:+z.1f} points"
    return f" Accuracy changed by {_points(best.changes['accuracy'], '+')}{also}."


def _points(change: Estimate, sign: str = "") -> str:
    mean, low, high = (f"{100 * x:{sign}z.1f}" for x in (change.mean, *change.clipped()))
    return f"{mean} points (95% interval {low} to {high})" if change.n > 1 else f"{mean} points"


def _against_chance(change: Estimate, p_value: float, others: int) -> str:
    if change.n < 2:
        return "One seed cannot tell whether that is chance."
    text = "That is more than chance" if p_value < SIGNIFICANCE else "That could still be chance"
    return text + (", allowing for the number of comparisons." if others else ".")
