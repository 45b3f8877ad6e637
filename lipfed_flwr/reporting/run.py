"""The report on a run."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

import pandas as pd

from lipfed_flwr.config.fields import level_of
from lipfed_flwr.config.split import can_show_no_gap
from lipfed_flwr.core.errors import clients_named, listing
from lipfed_flwr.core.text import is_missing, percent
from lipfed_flwr.reporting import words
from lipfed_flwr.reporting.document import Block, Document, Plot, Plots
from lipfed_flwr.reporting.models import cut_offs, equation_table, site_models_table, threshold_text
from lipfed_flwr.reporting.next_step import after_run
from lipfed_flwr.reporting.sites import pictures
from lipfed_flwr.reporting.sites.answer import NOTES, calibration, model_document, reversal
from lipfed_flwr.reporting.sites.details import new_site_range, sites_tables
from lipfed_flwr.reporting.sites.limits import limits
from lipfed_flwr.reporting.words import Names, Subject, Summary, joined, paragraphs
from lipfed_flwr.storage.stored_run import StoredRun

VALIDATION_NOTE = "These are validation figures, for tuning. No test data was scored."
# What each shift does, and the level at which it does nothing.
_SHIFTS = {
    "noise-std": ("Noise was added to", 0),
    "blur-std": ("Blur was added to", 0),
    "contrast": ("The contrast was changed in", 1),
    "resolution": ("The resolution was lowered in", 1),
}


def run_document(run: StoredRun) -> Document:
    title = f"{run.settings['method']} on {words.data_name(run)}"
    apart = Subject.of_run(run, run.held_out) if run.held_out else None
    subject = Subject.of_run(run) if run.is_tested and run.status == "completed" else apart
    if subject:
        document = model_document(title, subject, pd.DataFrame(subject.analysis.subgroup_columns()))
        document.subtitle += f". The model did not train on these {subject.names.case}s."
        if apart and run.is_tested and not run.task.turns:
            document.answer += paragraphs(_at_held_out_sites(run, apart))
        elif apart:
            document.answer[:0] = paragraphs(_at_held_out_sites(run, apart))
        document.answer[:0] = paragraphs(simulation(run))
    else:
        document = Document(title, [_why_no_figures(run)], run.summary["warnings"])
    document.answer[:0] = _absences(run)
    if run.summary.get("privacy"):
        document.answer.append(privacy_text(run.summary))
    if run.status == "completed":
        notes = [*_notes(run), *document.sections.pop(NOTES, ())]
        document.step = after_run(run, subject)
        document.sections["Held-out sites"] = _held_out_tables(apart, notes) if apart else []
        document.sections["The model's equation"] = [equation_table(run)]
        document.sections[NOTES] = notes
    details = document.details
    settings = run.settings | {"trained on": run.summary["device"]} | run.summary["versions"]
    document.details = lambda: {
        **details(),
        "Each site's own model": [site_models_table(run)],
        "Round by round": [_convergence(run.rounds)],
        "Settings and versions": [words.settings_text(settings)],
    }
    return document


def _why_no_figures(run: StoredRun) -> str:
    if run.status == "completed":
        return (
            "Nothing was tested: the model was fitted on all rows (test-fraction = 0). Judge it by a "
            "run with the same settings that sets rows or sites aside."
        )
    if run.status == "failed":
        return f"This run failed, so it has no result. {run.summary['error']}"
    done = f"{run.summary['rounds_completed']} of {run.settings['rounds']} rounds"
    return f"This run has no result: it was stopped after {done}, or is still going."


def simulation(run: StoredRun) -> Iterator[str]:
    """Say what was made up about the sites, if anything was."""
    names, sites, evidence = Names.of_run(run), run.task.sites, run.evidence
    if words.has_made_up_sites(run):
        how = "" if run.settings["partition"] == "equal" else ", each with its own mix of labels"
        yield f"The sites are made up: the {names.case}s were dealt out to {len(sites)} clients{how}."
    for setting, (what, neutral) in _SHIFTS.items():
        at: dict[float, list[str]] = {}
        for client, site in enumerate(sites):
            level = level_of(run.setting(setting), run.task.place_of(client), neutral)
            at.setdefault(level, []).append(names.site(site))
        rest = ", and the other sites were left alone" if at.pop(neutral, None) else ""
        if at:
            low, high = (f"{level:g} at {joined(at[level], 4)}" for level in (min(at), max(at)))
            levels = f"goes from {low} to {high}" if len(at) > 1 else f"is {low}"
            yield f"{what} the {names.case}s on purpose: {setting} {levels}{rest}."
    if (copies := evidence.copies) > 1:
        total = int(evidence.cells.count.sum())
        scored = f"A run's {total:,} test cases are the same {total // copies:,}"
        scored = "All figures are of the same" if evidence.hidden.any() else scored
        yield f"{scored} {names.case}s, scored {copies} times. Intervals count each only once."
        if can_show_no_gap(run.settings, run.task) and not run.summary.get("site_models"):
            yield "No gap between sites can show in this run: all score the same data."


def _at_held_out_sites(run: StoredRun, apart: Subject) -> Iterator[str]:
    """Where the whole report is on them, say so. Else set them beside the others."""
    clients, accuracy = len(apart.layout.clients), apart.summary["accuracy"]
    names = f"{clients:,} sites" if apart.analysis.crowd else apart.sites(range(clients))
    if run.task.turns:
        yield "Each site was left out in turn, and scored on all its rows by a model of the others."
        yield "The saved model was then trained on all sites."
    elif not run.is_tested:
        yield f"These figures are of {names}, held out of training. No other rows were tested."
    elif is_missing(accuracy):
        yield f"Too few people of a label were held out at {names} to report (hide-below)."
    else:
        yield f"At {names}, held out of training, accuracy is {percent(accuracy)} on average."
        yield f"At the other sites it is {percent(run.summary['accuracy'])}."
        ours, theirs = (each.pooled["auc"].value for each in (apart.analysis, run.analysis))
        if not is_missing(ours + theirs):
            yield f"The AUC is {ours:.2f}, against {theirs:.2f}."
        if apart.analysis.crowd:
            yield words.worst_tenth_text(apart.summary)
        yield from reversal(apart)
        yield from calibration(apart, "There, the")
    ranges = run.summary.get("new_site", {})
    wanted = {"auc": "an AUC", "calibration_slope": "a calibration slope"}
    if expected := [f"{wanted[m]} of {new_site_range(ranges[m])}" for m in wanted if m in ranges]:
        yield f"At a new site like these, expect {joined(expected)}."


def _held_out_tables(apart: Subject, told: list[Block]) -> list[Block]:
    crowd = pictures.crowd_forest(apart.summary, apart.names) if apart.analysis.crowd else None
    tables = sites_tables(apart, ["accuracy", "auc", "calibration_slope"])
    notes = (note for note in limits(apart) if note not in told)
    introduction = (
        "These sites did not train, and were scored on all their rows. A star marks one that serves "
        "some group worse than the others of them do."
    )
    return [introduction, crowd, *tables, *notes]


def _notes(run: StoredRun) -> Iterator[str]:
    summary = run.summary
    if summary["evaluated_on"] == "validation":
        yield VALIDATION_NOTE
    if run.setting("threshold") is not None or {*cut_offs(run).values()} - {0.5}:
        yield threshold_text(run)
    if summary.get("site_models"):
        who = "Each site that trained" if run.task.held_out else "Each site"
        verb = "was scored with" if run.is_tested and not run.task.turns else "has"
        where = "at its node" if summary["deployed"] else "in the run's folder"
        yield f"{who} {verb} its own model, which is {where}."
    if run.setting("class_weight") == "balanced":
        yield (
            "Training counted every label alike (class-weight), so the probabilities of rare labels "
            "are too high. Do not read them as risks."
        )
    if "round_kept" in summary:
        yield (
            f"This is the model of round {summary['round_kept']}, which had the lowest validation loss "
            f"of the {summary['rounds_completed']} that were trained."
        )


def _absences(run: StoredRun) -> Iterator[str]:
    summary, clients, missing = run.summary, len(run.task.clients), run.summary["missing_clients"]
    if (scored := summary.get("clients_scored", clients)) < clients:
        last = summary.get("round_kept", summary["rounds_completed"])
        names = clients_named(n for n, rounds in missing.items() if last in rounds["scoring"])
        yield (
            f"These figures cover only {scored} of {clients} clients. Not scored, and perhaps served "
            f"worse than any here: {names}."
        )
    if missing:
        each = (f"{name} ({_stages(rounds)})" for name, rounds in missing.items())
        yield f"The run went on without {clients_named(each)}."


def _stages(rounds: Mapping[str, list[int]]) -> str:
    return "; ".join(f"{stage} in round {_spans(n)}" for stage, n in rounds.items() if n)


def _spans(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return listing(f"{run[0]} to {run[-1]}" if run[1:] else run[0] for run in runs)


def privacy_text(summary: Summary) -> str:
    privacy, spent = summary["privacy"], f"{summary['dp_epsilon_spent']:.6g}"
    bound = "" if summary["status"] == "completed" else "at most "
    is_seeded = privacy["noise"] == "seeded"
    seeded = "The noise is seeded, so this simulation is not private. " if is_seeded else ""
    if privacy.get("epsilon_model"):
        return (
            f"The model was trained by DP-SGD. With the statistics, a site has spent {bound}epsilon "
            f"{spent} and delta {summary['dp_delta']:g} for adding or removing one training record. The "
            f"model's part is at most {privacy['epsilon_model']:g}. {seeded}{privacy['outside']}"
        )
    return (
        "Laplace noise on the shared subgroup statistics, with epsilon "
        f"{privacy['epsilon_per_round']:.4g} a round. In this run a client has spent {bound}{spent} in "
        f"total, of a budget of {privacy['epsilon_total']:.6g}, for adding or removing one record. "
        f"{seeded}Model updates are not differentially private, and the counts of "
        f"{summary['evaluated_on']} examples and correct predictions are exact."
    )


def _convergence(rounds: pd.DataFrame) -> Plots:
    plots = []
    for metric in words.headline_metrics("accuracy_spread" in rounds):
        numbers, values = rounds[["round", metric]].dropna().to_numpy(float).T
        if len(numbers) > 1:
            ticks = pictures.ticks_for(values)
            x = {0.0: f"{numbers[0]:.0f}", 1.0: f"{numbers[-1]:.0f}"}
            y = {float(pictures.placed(t, ticks)): pictures.tick_text(metric, t) for t in ticks}
            line = pictures.placed(numbers, numbers), pictures.placed(values, ticks)
            plots.append(Plot(words.TITLES[metric], x, y, line))
    return Plots("The model after each round that was scored.", "Round", "", plots, is_large=True)
