"""The report on a sweep."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lipfed_flwr.config import catalog
from lipfed_flwr.core.errors import listing
from lipfed_flwr.reporting import next_step, tables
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
from lipfed_flwr.reporting.sites.details import CROWD_DEFINITIONS, DEFINITIONS, settings_table
from lipfed_flwr.reporting.sites.pictures import heat_map
from lipfed_flwr.reporting.tuning import assigned, plan_lines, trials_table, tuning_verdict
from lipfed_flwr.reporting.verdict import caveats, findings_over_seeds, verdict
from lipfed_flwr.reporting.words import counted, data_name, headline_metrics


def sweep_document(
    sweep: AnySweep, notices: Sequence[str] = (), figures: Sequence[Image] = ()
) -> Document:
    tested, gains, blocked = sweep.tested, site_gains(sweep.tested), obstacle(sweep.variants)
    answer, notes = [*filter(None, [blocked]), *_setting(sweep)], []
    # Conditions that share their FedAvg runs are told together.
    for start in () if blocked else distinct(_start(variant, tested) for variant in tested):
        paired = [each for each in distinct(sweep.paired) if each.baseline.name == start.name]
        answer += [*simulation(start.first), *verdict(start, paired)]
        notes.append(findings_over_seeds(start))
    own = tuning_verdict(sweep.tuning, sweep.layout) if sweep.tuning and not blocked else []
    own += (f"{name} has {assigned(each)}." for name, each in sweep.layout.method_settings.items())
    notes += [*_advice(sweep), *(text for text in caveats(sweep.variants) if text != blocked)]
    data = dict.fromkeys(data_name(variant.first) for variant in sweep.variants)
    changes = tables.differences_table(sweep.paired, headline_metrics(are_crowds(tested)))
    return Document(
        f"Comparison on {listing(data)}" if data else "Comparison",
        list(dict.fromkeys(answer)),
        [*_warnings(sweep), *_mismatches(sweep), *notices],
        f"{listing(sweep.layout.methods, 20)}; {counted(len(sweep.layout.seeds), 'seed')}",
        tables.results_picture(tested, sweep.paired),
        _next_step(sweep),
        [
            ("Differences from FedAvg", [changes]),
            ("Held-out sites", [tables.held_out_table(sweep.variants)]),
            ("Did joining help each site?", [] if blocked else [joining_overview(tested, gains)]),
            ("What tuning chose" if sweep.tuning else "Settings that differ", own),
            ("Good to know", notes),
        ],
        _details(sweep, gains, figures),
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
    if any(variant.first.task.turns for variant in sweep.variants):
        yield "Each site was left out in turn, and scored by a model trained on the others."
    if len(sweep.tested) < len(sweep.variants):
        yield "With test-fraction = 0, only the held-out sites were tested. See their table."


def _advice(sweep: AnySweep) -> Iterator[str]:
    layout = sweep.layout
    if BASELINE not in layout.methods:
        yield f"Add {BASELINE} to the methods to see how far each one differs from it."
    for run in [variant.first for variant in sweep.variants[:1]]:
        if not (
            catalog.DATASETS[run.settings["dataset"]].is_public
            or run.held_out
            or ALONE in layout.methods
        ):
            yield f"To see whether joining helped each site, add {ALONE}, in which each trains alone."


def _next_step(sweep: AnySweep) -> NextStep | None:
    runs = [run for run in sweep.runs.values() if run.status == "completed"]
    if sweep.failures or not runs or obstacle(sweep.variants):
        return None
    first_choice = next_step.methods_for(runs[0])[0]
    if chosen := [run for run in runs if run.settings["method"] == first_choice]:
        return next_step.use(chosen[0], sweep.path)
    return next_step.compare(runs[0], sweep.path)


def _details(sweep: AnySweep, gains: Sequence[Gain], figures: Sequence[Image]) -> Sections:
    tested, paired = sweep.tested, sweep.paired
    results = [tables.summary_table(tested, paired), tables.differences_table(paired)]
    yield "All the figures", [*results, tables.fairness_table(tested)]
    yield "Each site against training alone", [joining_table(gains)]
    if sweep.tuning:
        yield "All that was tried", [*plan_lines(sweep.tuning), trials_table(sweep.tuning)]
    yield "Figures for a paper, which are also in the folder", figures
    for variant in (variant for variant in distinct(tested) if not variant.is_crowd):
        yield (
            f"Every subgroup under {variant.name}",
            [heat_map(variant.subgroups, variant.subjects[0].names)],
        )
    bold = "Bold marks the best figure of the methods on the same data, which may be so by chance."
    yield "How to read this", [CROWD_DEFINITIONS if are_crowds(tested) else DEFINITIONS, bold]
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for run in sweep.runs.values():
        for name, value in (run.settings | run.summary["versions"]).items():
            values[name][str(value)] = None
    settings = {name: " | ".join(each) for name, each in values.items() if name != "out"}
    yield "Settings and versions", [settings_table(settings)]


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
