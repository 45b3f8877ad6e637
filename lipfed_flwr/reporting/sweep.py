"""The report on a sweep."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lipfed_flwr.config import catalog
from lipfed_flwr.core.errors import listing
from lipfed_flwr.reporting import next_step, tables, words
from lipfed_flwr.reporting.comparison import (
    BASELINE,
    AnySweep,
    Variant,
    are_crowds,
    distinct,
    obstacle,
)
from lipfed_flwr.reporting.document import Document, Image, NextStep, Sections
from lipfed_flwr.reporting.joining import ALONE, Gain, joining_overview, joining_table, site_gains
from lipfed_flwr.reporting.run import simulation
from lipfed_flwr.reporting.sites.details import CROWD_DEFINITIONS, DEFINITIONS
from lipfed_flwr.reporting.sites.pictures import heat_map
from lipfed_flwr.reporting.tuning import assigned, plan_lines, trials_table, tuning_verdict
from lipfed_flwr.reporting.verdict import caveats, findings_over_seeds, narrowest, verdict


def sweep_document(
    sweep: AnySweep, notices: Sequence[str] = (), figures: Sequence[Image] = ()
) -> Document:
    tested, gains, blocked = sweep.tested, site_gains(sweep.tested), obstacle(sweep.variants)
    answer, findings = [*filter(None, [blocked]), *_setting(sweep)], []
    if not (blocked or sweep.paired or BASELINE in sweep.layout.methods):
        answer += narrowest(tested)
    # Conditions that share their FedAvg runs are told together.
    for start in () if blocked else distinct(_start(variant, tested) for variant in tested):
        paired = [each for each in distinct(sweep.paired) if each.baseline.name == start.name]
        answer += [*words.paragraphs(simulation(start.first)), *verdict(start, paired)]
        findings.append(findings_over_seeds(start))
    own = tuning_verdict(sweep.tuning, sweep.layout) if sweep.tuning and not blocked else []
    own += (f"{name} has {assigned(each)}." for name, each in sweep.layout.method_settings.items())
    notes = [*_advice(sweep), *(text for text in caveats(sweep.variants) if text != blocked)]
    data = dict.fromkeys(words.data_name(variant.first) for variant in sweep.variants)
    return Document(
        f"Comparison on {listing(data)}" if data else "Comparison",
        list(dict.fromkeys(answer)),
        [*_warnings(sweep), *_mismatches(sweep), *notices],
        f"{listing(sweep.layout.methods, 20)}; {words.counted(len(sweep.layout.seeds), 'seed')}",
        tables.results_picture(sweep),
        None if blocked or sweep.failures else _next_step(sweep),
        {
            "Differences from FedAvg": [tables.differences_table(sweep, is_brief=True)],
            "Held-out sites": [tables.held_out_table(sweep)],
            "Did joining help each site?": [] if blocked else [joining_overview(tested, gains)],
            "What tuning chose" if sweep.tuning else "Settings that differ": own,
            "Findings": findings,
            "Good to know": notes,
        },
        lambda: _details(sweep, gains, figures),
    )


def _start(variant: Variant, variants: Sequence[Variant]) -> Variant:
    """Return FedAvg in this variant's condition, or else the first method."""
    alike = (other for other in variants if other.varied == variant.varied)
    return variant.reference(BASELINE, variants) or next(alike)


def _setting(sweep: AnySweep) -> Iterator[str]:
    if failures := sweep.failures:
        yield (
            f"{len(failures)} of {len(sweep.layout.trained_slots())} runs did not complete, and are in "
            f"none of the figures: {listing(failures, most=5)}."
        )
    elif len({frozenset(variant.runs) for variant in sweep.variants}) > 1:
        yield (
            "The methods were not all run with the same seeds, so their means may be of other test "
            "rows. Only a seed that a method shares with FedAvg gives a difference from it."
        )
    if any(variant.first.task.turns for variant in sweep.variants):
        yield "Each site was left out in turn, and scored by a model trained on the others."
    if len(sweep.tested) < len(sweep.variants):
        yield "With test-fraction = 0, only the held-out sites were tested. See their table."


def _advice(sweep: AnySweep) -> Iterator[str]:
    methods, runs = sweep.layout.methods, [variant.first for variant in sweep.tested]
    if BASELINE not in methods:
        yield f"Add {BASELINE} to the methods to see how far each one differs from it."
    is_own = runs and not catalog.DATASETS[runs[0].settings["dataset"]].is_public
    if is_own and not runs[0].held_out and ALONE not in methods:
        yield f"To see whether joining helped each site, add {ALONE}, in which each trains alone."


def _next_step(sweep: AnySweep) -> NextStep:
    runs = list(sweep.runs.values())
    first_choice = next_step.methods_for(runs[0])[0]
    if chosen := [run for run in runs if run.settings["method"] == first_choice]:
        return next_step.fit_on_all_rows(chosen[0], sweep.path)
    return next_step.compare(runs[0], sweep.path)


def _details(sweep: AnySweep, gains: Sequence[Gain], figures: Sequence[Image]) -> Sections:
    tuning, values = sweep.tuning, defaultdict[str, dict[str, None]](dict)
    for run in sweep.runs.values():
        for name, value in (run.settings | run.summary["versions"]).items():
            values[name][str(value)] = None
    settings = {name: " | ".join(each) for name, each in values.items() if name != "out"}
    results = tables.summary_table, tables.differences_table, tables.fairness_table
    heat_maps = {
        f"Every subgroup under {each.name}": [heat_map(each.subgroups, each.subjects[0].names)]
        for each in distinct(sweep.tested)
        if not each.is_crowd
    }
    bold = "Bold marks the best figure of the methods on the same data, which may be so by chance."
    return {
        "All the figures": [table(sweep) for table in results],
        "Each site against training alone": [joining_table(gains)],
        "All that was tried": [*plan_lines(tuning), trials_table(tuning)] if tuning else [],
        "Figures for a paper, which are also in the folder": figures,
        **heat_maps,
        "How to read this": [CROWD_DEFINITIONS if are_crowds(sweep.tested) else DEFINITIONS, bold],
        "Settings and versions": [words.settings_text(settings)],
    }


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
