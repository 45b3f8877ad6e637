"""The report on a run."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import pandas as pd

from lipfed_flwr.config.fields import level_of
from lipfed_flwr.config.split import can_show_no_gap
from lipfed_flwr.core.errors import clients_named, listing
from lipfed_flwr.core.text import is_missing, percent
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.reporting.document import Document, Plot, Plots, Sections
from lipfed_flwr.reporting.models import equation_table, site_models_table, value_text
from lipfed_flwr.reporting.next_step import after_run
from lipfed_flwr.reporting.sites import pictures
from lipfed_flwr.reporting.sites.answer import answer, calibration, reversal, size
from lipfed_flwr.reporting.sites.details import details, new_site_range, settings_table, sites_table
from lipfed_flwr.reporting.sites.limits import limits
from lipfed_flwr.reporting.sites.subject import Subject
from lipfed_flwr.reporting.words import (
    TITLES,
    Names,
    data_name,
    figure_text,
    has_made_up_sites,
    headline_metrics,
    joined,
    worst_tenth_sentence,
)
from lipfed_flwr.storage.stored_run import StoredRun

VALIDATION_NOTE = "These are validation figures, for tuning. No test data was scored."
_UNTESTED = (
    "Nothing was tested: the model was fitted on all rows (test-fraction = 0). Judge it by a run "
    "with the same settings that sets rows or sites aside."
)
# What each shift does, and the level at which it does nothing.
_SHIFTS = {
    "noise_std": ("Noise was added to", 0),
    "blur_std": ("Blur was added to", 0),
    "contrast": ("The contrast was changed in", 1),
    "resolution": ("The resolution was lowered in", 1),
}


def run_document(run: StoredRun) -> Document:
    title, warnings = f"{run.settings['method']} on {data_name(run)}", run.summary["warnings"]
    absences, privacy = _absences(run), _privacy(run.summary)
    if run.status != "completed":
        return Document(
            title, [*absences, _no_result(run), *privacy], warnings, details=_details(run)
        )
    apart = Subject.of_run(run, run.held_out) if run.held_out else None
    subject = Subject.of_run(run) if run.is_tested else apart
    step, equation = after_run(run, subject), ("The model's equation", [equation_table(run)])
    if subject is None:
        sections = [equation, ("Good to know", [*_notes(run)])]
        opening = [*absences, _UNTESTED, *privacy]
        return Document(
            title, opening, warnings, step=step, sections=sections, details=_details(run)
        )

    (opening, overall), notes = answer(subject), [*_notes(run), *limits(subject)]
    if apart and run.is_tested and not run.task.turns:
        opening.append(" ".join([*_beside_the_others(run, apart), *_at_a_new_site(run)]))
        notes = list(dict.fromkeys([*notes, *limits(apart)]))
    elif apart:
        opening.insert(0, " ".join([_only_held_out(run, apart), *_at_a_new_site(run)]))
    subgroups = pd.DataFrame(subject.analysis.subgroup_columns())
    return Document(
        title,
        [*absences, *simulation(run), *opening, *privacy],
        warnings,
        f"{size(subject)}, held out of training",
        pictures.first_picture(subject.summary, subgroups, subject.names),
        step,
        [
            ("Findings", [pictures.findings_table(subject.summary, subject.names)]),
            ("The model as a whole", overall),
            ("Held-out sites", _held_out_tables(apart) if apart else []),
            equation,
            ("Good to know", notes),
        ],
        _details(run, subject, subgroups),
    )


def _details(run: StoredRun, subject: Subject | None = None, subgroups: Any = None) -> Sections:
    yield "Each site's own model", [site_models_table(run)]
    if subject:
        yield from details(subject, subgroups)
    yield "Round by round", [_convergence(run.rounds)]
    machine = {"trained on": run.summary["device"]} | run.summary["versions"]
    yield "Settings and versions", [settings_table(run.settings | machine)]


def _no_result(run: StoredRun) -> str:
    if run.status == "failed":
        return f"This run failed, so it has no result. {run.summary['error']}"
    done = f"{run.summary['rounds_completed']} of {run.settings['rounds']} rounds"
    return f"This run has no result: it was stopped after {done}, or is still going."


def simulation(run: StoredRun) -> list[str]:
    """Return a paragraph on what was made up about the sites, if anything was."""
    names, sites, lines = Names.of_run(run), run.task.sites, []
    if has_made_up_sites(run):
        how = "" if run.settings["partition"] == "equal" else ", each with its own mix of labels"
        lines.append(
            f"The sites are made up: the {names.case}s were dealt out to {len(sites)} clients{how}."
        )
    for setting, (what, neutral) in _SHIFTS.items():
        at: dict[float, list[str]] = {}
        for k, site in enumerate(sites):
            at.setdefault(level_of(run.setting(setting), run.task.place_of(k), neutral), []).append(
                site
            )
        if at.keys() != {neutral}:
            ends = (f"{x:g} at {joined([*map(names.site, at[x])], 4)}" for x in (min(at), max(at)))
            levels = (
                "goes from {} to {}".format(*ends) if len(at) > 1 else f"is {min(at):g} for all"
            )
            lines.append(
                f"{what} the {names.case}s on purpose: {setting.replace('_', '-')} {levels}."
            )
    evidence = run.evidence
    if evidence.copies > 1:
        total, copies = int(evidence.cells.count.sum()), evidence.copies
        scored = f"A run's {total:,} test cases are the same {total // copies:,}"
        scored = "All figures are of the same" if evidence.hidden.any() else scored
        lines.append(
            f"{scored} {names.case}s, scored {copies} times. Intervals count each only once."
        )
    if (
        run.is_tested
        and can_show_no_gap(run.settings, run.task)
        and not run.summary.get("site_models")
    ):
        lines.append("No gap between sites can show in this run: all score the same data.")
    return [" ".join(lines)] if lines else []


def _held_out_names(apart: Subject) -> str:
    clients = len(apart.layout.clients)
    return f"{clients:,} sites" if apart.analysis.crowd else apart.sites(range(clients))


def _only_held_out(run: StoredRun, apart: Subject) -> str:
    if run.task.turns:
        return (
            "Each site was left out in turn, and scored on all its rows by a model trained on the "
            "others. The saved model was then trained on all sites."
        )
    return f"These figures are of {_held_out_names(apart)}, held out of training. No other rows were tested."


def _beside_the_others(run: StoredRun, apart: Subject) -> list[str]:
    names, summary = _held_out_names(apart), apart.summary
    if is_missing(summary["accuracy"]):
        return [f"Too few people of a label were held out at {names} to report (hide-below)."]
    text = (
        f"At {names}, held out of training, accuracy is {percent(summary['accuracy'])} on average, "
    )
    text += f"against {percent(run.summary['accuracy'])} at the other sites."
    ours, theirs = (each.pooled["auc"].value for each in (apart.analysis, run.analysis))
    if not is_missing(ours + theirs):
        text += f" The AUC is {ours:.2f}, against {theirs:.2f}."
    if apart.analysis.crowd:
        text += f" {worst_tenth_sentence(summary['worst_tenth_accuracy'], summary['worst_tenth_by_chance'])}"
    return [text, *reversal(apart), *calibration(apart, "There, its")]


def _at_a_new_site(run: StoredRun) -> list[str]:
    wanted, ranges = (
        {"auc": "an AUC", "calibration_slope": "a calibration slope"},
        run.summary.get("new_site", {}),
    )
    expected = [
        f"{name} of {new_site_range(ranges[m])}" for m, name in wanted.items() if m in ranges
    ]
    return [f"At a new site like these, expect {joined(expected)}."] if expected else []


def _held_out_tables(apart: Subject) -> list[Any]:
    tables = [sites_table(apart, ["accuracy", "auc", "calibration_slope"])]
    tables += [pictures.crowd_forest(apart.summary, apart.names)] if apart.analysis.crowd else []
    return ["These sites did not train, and were scored on all their rows.", *tables]


def _notes(run: StoredRun) -> Iterator[str]:
    summary = run.summary
    if summary["evaluated_on"] == "validation":
        yield VALIDATION_NOTE
    if run.setting("threshold") is not None:
        yield _threshold(run)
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


def _threshold(run: StoredRun) -> str:
    layout, setting = run.evidence.layout, run.setting("threshold")
    sites = run.summary.get("site_models", {}).values()
    used = {site.get("threshold") for site in sites} or {run.summary["threshold"]}
    start = f"of {value_text(used.pop())}" if len(used) == 1 else "that each site chose for itself"
    text = f"A case counts as '{layout.labels[layout.positive]}' from a probability {start}"
    text += ", before the sites' offsets." if any("gained" in site for site in sites) else "."
    if not isinstance(setting, str):
        return text
    aim, found = (
        float(setting.partition("=")[2]),
        run.evidence.for_pooling.by_label[:, layout.positive].sum(),
    )
    text += f" That was fitted on training rows, for a sensitivity of {percent(aim)}."
    if found.count:
        reached = Figure.of_share(found.value, found.size)
        text += f" On the {run.summary['evaluated_on']} rows it is {figure_text('tpr', reached)}."
        if reached.high < aim:
            text += " That misses the aim: the model does better on rows that it was trained on."
    return text


def _absences(run: StoredRun) -> list[str]:
    summary, clients = run.summary, len(run.task.clients)
    missing, lines = summary["missing_clients"], []
    if (scored := summary.get("clients_scored", clients)) < clients:
        last = summary.get("round_kept", summary["rounds_completed"])
        names = clients_named(n for n, rounds in missing.items() if last in rounds["scoring"])
        lines.append(
            f"These figures cover only {scored} of {clients} clients. Not scored, and perhaps served "
            f"worse than any here: {names}."
        )
    if missing:
        each = (f"{name} ({_stages(rounds)})" for name, rounds in missing.items())
        lines.append(f"The run went on without {clients_named(each)}.")
    return lines


def _stages(rounds: Mapping[str, list[int]]) -> str:
    return "; ".join(f"{stage} in round {_spans(n)}" for stage, n in rounds.items() if n)


def _spans(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return listing(f"{run[0]} to {run[-1]}" if run[1:] else run[0] for run in runs)


def _privacy(summary: Mapping[str, Any]) -> list[str]:
    bound = "" if summary["status"] == "completed" else "at most "
    return [privacy_text(summary, bound)] if summary.get("privacy") else []


def privacy_text(summary: Mapping[str, Any], bound: str) -> str:
    privacy, spent = summary["privacy"], f"{summary['dp_epsilon_spent']:.6g}"
    seeded = "The noise is seeded, so this simulation is not private. " * (
        privacy["noise"] == "seeded"
    )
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
    for metric in headline_metrics("accuracy_spread" in rounds):
        numbers, values = rounds[["round", metric]].dropna().to_numpy(float).T
        if len(numbers) > 1:
            ticks = pictures.ticks_for(values)
            x = {0.0: f"{numbers[0]:.0f}", 1.0: f"{numbers[-1]:.0f}"}
            y = {float(pictures.placed(t, ticks)): pictures.tick_text(metric, t) for t in ticks}
            line = pictures.placed(numbers, numbers), pictures.placed(values, ticks)
            plots.append(Plot(TITLES[metric], x, y, line))
    return Plots("The model after each round that was scored.", "Round", "", plots, is_large=True)
