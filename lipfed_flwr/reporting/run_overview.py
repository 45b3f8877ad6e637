"""A run in plain words. It never gives a discrepancy without accuracy and worst subgroup."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from lipfed_flwr.config.split import can_show_no_gap, shares_test
from lipfed_flwr.core.errors import clients_named, listing
from lipfed_flwr.core.text import MISSING, is_missing, number, percent
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.reporting.comparison import VALIDATION_NOTE, model_budget, privacy_limits
from lipfed_flwr.reporting.equation import equation_table
from lipfed_flwr.reporting.overview import Overview
from lipfed_flwr.reporting.site_tables import GROUPS, groups_table, held_out_table, new_site_range
from lipfed_flwr.reporting.sites.alerts import reversal
from lipfed_flwr.reporting.sites.answer import Answer
from lipfed_flwr.reporting.sites.crowd import worst_tenth
from lipfed_flwr.reporting.sites.next_step import after_run, audit_elsewhere
from lipfed_flwr.reporting.sites.plots import parts_of
from lipfed_flwr.reporting.sites.terms import Terms, joined
from lipfed_flwr.reporting.tables import Table
from lipfed_flwr.storage.stored_run import StoredRun


def terms_of(run: StoredRun) -> Terms:
    return Terms(run.evidence.layout, *map(run.setting, ("label", "client_column", "positive")))


def answer_of(run: StoredRun) -> Answer | None:
    """Return the answer on the run's test rows or, if it has none, on any held-out sites."""
    if run.status != "completed":
        return None
    return Answer(run.analysis, terms_of(run), run.summary) if run.is_tested else _held_out(run)


def _held_out(run: StoredRun) -> Answer | None:
    if not run.held_out:
        return None
    terms = replace(terms_of(run), layout=run.held_out.layout)
    return Answer(run.held_out, terms, run.summary | run.summary["held_out"])


def run_overview(run: StoredRun) -> Overview:
    title, warnings = (
        f"{run.settings['method']} on {run.settings['dataset']}",
        run.summary["warnings"],
    )
    verdict = [*_absences(run), *_result(run), *_privacy(run.summary)]
    if run.status != "completed":
        return Overview(title, verdict, warnings)
    tables = {"The model's equation": equation_table(run), "Site models": _site_models(run)}
    if not (answer := answer_of(run)):
        step = audit_elsewhere(run.path, run.settings, run.summary["given"])
        return Overview(title, verdict, warnings, "", step, tables)
    limits, others = answer.limits(), run.held_out if run.task.held_out and run.is_tested else None
    tables[GROUPS] = groups_table(answer.terms, Right=answer.analysis, Held_out=others)
    if apart := _held_out(run):
        tables["Held-out sites"] = held_out_table(parts_of(apart.analysis, apart.terms))
        limits = list(dict.fromkeys(limits + apart.limits()))
    step = after_run(answer, run.path, run.settings)
    size = f"{answer.size()}, held out of training"
    return Overview(title, verdict, warnings, size, step, tables, limits)


def _result(run: StoredRun) -> list[str]:
    summary = run.summary
    if run.status == "failed":
        return [f"This run failed, so it has no result. {summary['error']}"]
    if run.status != "completed":
        done = f"{summary['rounds_completed']} of {run.settings['rounds']} rounds"
        return [f"This run has no result: it was stopped after {done}, or is still going."]
    lines = [
        "Nothing was tested: the model was fitted on all rows (test-fraction = 0). Judge it by a run "
        "with the same settings that sets rows or sites aside."
    ]
    if answer := answer_of(run):
        lines = answer.opening()
        if not answer.analysis.crowd:
            lines.append(f"{_accuracy(answer)} {_discrepancy(run, answer)}")
        if can_show_no_gap(run.settings, run.task) and not summary.get("site_models"):
            lines.insert(0, "No gap between sites can show in this run: all score the same data.")
    if apart := _held_out(run):
        lines.insert(
            len(lines) if run.is_tested and not run.task.turns else 0, _at_new_sites(run, apart)
        )
    if summary["evaluated_on"] == "validation":
        lines.append(VALIDATION_NOTE)
    if (threshold := run.setting("threshold")) is not None:
        lines.append(_threshold(run, threshold))
    if summary.get("site_models"):
        where = "at its node" if summary["deployed"] else "in the run's folder"
        is_scored = run.is_tested and not run.task.turns
        who = "Each site that trained" if run.task.held_out else "Each site"
        lines.append(
            f"{who} {'was scored with' if is_scored else 'has'} its own model, which is {where}."
        )
    if run.setting("class_weight") == "balanced":
        lines.append(
            "Training counted every label alike (class-weight), so the probabilities of rare labels "
            "are too high. Do not read them as risks."
        )
    if "round_kept" in summary:
        lines.append(
            f"This is the model of round {summary['round_kept']}, which had the lowest validation loss "
            f"of the {summary['rounds_completed']} that were trained."
        )
    return lines


def _at_new_sites(run: StoredRun, apart: Answer) -> str:
    """Where the whole report is on held-out sites, say so. Else set them beside the others."""
    analysis, terms = apart.analysis, apart.terms
    names = joined([*map(terms.site, range(len(analysis.layout.clients)))])
    if analysis.crowd:
        names = f"{len(analysis.layout.clients):,} sites"
    if run.task.turns:
        lines = [
            "Each site was left out in turn, and scored on all its rows by a model trained on the "
            "others. The saved model was then trained on all sites."
        ]
    elif not run.is_tested:
        lines = [f"These figures are of {names}, held out of training. No other rows were tested."]
    else:
        ours, theirs = (each.pooled["auc"].value for each in (analysis, run.analysis))
        figures = [f"accuracy is {percent(apart.summary['accuracy'])} on average"]
        others = [percent(run.summary["accuracy"])]
        if not is_missing(ours + theirs):
            figures, others = [*figures, f"the AUC is {ours:.2f}"], [*others, f"{theirs:.2f}"]
        lines = [
            f"At {names}, held out of training, {joined(figures)}, against {joined(others)} at the "
            "sites above.",
            *([worst_tenth(analysis.crowd.summary())] if analysis.crowd else ()),
            *reversal(analysis, terms, apart.reversed),
            *apart.calibration("There, its"),
        ]
        if is_missing(apart.summary["accuracy"]):
            lines[0] = f"Too few people of a label were held out at {names} to report (hide-below)."
    wanted = {"auc": "an AUC", "calibration_slope": "a calibration slope"}
    ranges = run.summary.get("new_site", {})
    if expected := [f"{wanted[m]} of {new_site_range(ranges[m])}" for m in wanted if m in ranges]:
        lines.append(f"At a new site like these, expect {joined(expected)}.")
    return " ".join(lines)


def _accuracy(answer: Answer) -> str:
    metrics, evidence, terms = answer.summary, answer.analysis.evidence, answer.terms
    counts = evidence.counts
    if not counts.sizes.any():
        return (
            "No site has enough test cases of two labels to report its accuracy (hide-below). Set "
            "more aside."
        )
    text = (
        f"Accuracy is {percent(metrics['accuracy'])} on average over the sites, and "
        f"{percent(metrics['worst_client_accuracy'])} at the worst one, "
        f"{terms.site(int(np.nanargmin(counts.client_accuracy)))}."
    )
    sizes = counts.sizes
    if few := [*map(terms.site, np.flatnonzero(evidence.answered & (sizes == 0)).tolist())]:
        text += f" That leaves out sites with too few people of a label to report: {listing(few)}."
    if tiny := [terms.site(k) for k, size in enumerate(sizes) if 0 < size < counts.min_size]:
        text += f" That includes sites with under {counts.min_size} cases: {listing(tiny)}."
    return text


def _discrepancy(run: StoredRun, answer: Answer) -> str:
    discrepancy = answer.summary["subgroup_discrepancy"]
    if is_missing(discrepancy):
        return "There is no subgroup discrepancy: no group can be judged at two sites."
    text = (
        f"The subgroup discrepancy, a typical group's gap between its best and worst site, is "
        f"{number(discrepancy)}. Sampling alone would give about "
        f"{number(answer.summary['sampling_floor'])}."
    )
    if shares_test(run.settings, run.task) and not answer.analysis.findings.at_clients:
        text += " The sites share their test data, which makes that and the findings cautious."
    return text


def _threshold(run: StoredRun, setting: float | str) -> str:
    layout = run.evidence.layout
    sites = run.summary.get("site_models", {}).values()
    used = {site.get("threshold") for site in sites} or {run.summary["threshold"]}
    start = f"of {_shown(used.pop())}" if len(used) == 1 else "that each site chose for itself"
    text = f"A case counts as '{layout.labels[layout.positive]}' from a probability {start}"
    if any("gained" in site for site in sites):
        text += ", before the sites' offsets"
    if not isinstance(setting, str):
        return f"{text}."
    aim, found = float(setting.partition("=")[2]), run.evidence.by_label[:, layout.positive].sum()
    text += f". That was fitted on training rows, for a sensitivity of {percent(aim)}."
    if found.count:
        reached = Figure.of_share(found.value, found.size)
        text += (
            f" On the {run.summary['evaluated_on']} rows it is {percent(reached.value)} (95% interval "
            f"{percent(reached.low)} to {percent(reached.high)})."
        )
        if reached.high < aim:
            text += " That misses the aim: the model does better on rows that it was trained on."
    return text


def _site_models(run: StoredRun) -> Table:
    """It has no rows if the sites have nothing to tell apart."""
    sites: dict[str, Any] = run.summary.get("site_models", {})
    columns: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for site in sites.values() for name in site["notes"]):
        title = name[:1].upper() + name[1:]
        columns[title] = [_shown(site["notes"].get(name)) for site in sites.values()]
    if len({site.get("threshold") for site in sites.values()}) > 1:
        columns["Own threshold"] = [_shown(site.get("threshold")) for site in sites.values()]
    caption = "What each site took for its own model."
    if any("gained" in site for site in sites.values()):
        for name in ("gained", "missed"):
            columns[f"Cases {name}"] = [_cases(site.get(name, {})) for site in sites.values()]
        caption += (
            f" Gained and missed are the {run.summary['evaluated_on']} cases, by true label, that the "
            "site's offsets turned right and turned wrong. Offsets change no probability."
        )
    rows = [list(row) for row in zip(sites, *columns.values(), strict=True)] if columns else []
    return Table(caption, ["Site", *columns], rows)


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):  # a threshold just under 1 must not read as 1
        return f"{value:.{9 if 0.999 < value < 1 else 3}g}"
    return MISSING if value is None else str(value)


def _cases(by_label: Mapping[str, int | None]) -> str:
    """A count under `hide-below` is None."""
    each = (f"{n or 'at most a few'} of '{label}'" for label, n in by_label.items() if n != 0)
    return ", ".join(each) or "none"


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
    if not (privacy := summary.get("privacy")):
        return []
    bound = "" if summary["status"] == "completed" else "at most "
    if privacy.get("epsilon_model"):
        return [
            f"The model was trained by DP-SGD. With the statistics, a site has spent {bound}"
            f"{model_budget(summary)}. {privacy_limits(summary)}"
        ]
    spent = (
        f"Laplace noise on the shared subgroup statistics, with epsilon "
        f"{privacy['epsilon_per_round']:.4g} a round. In this run a client has spent {bound}"
        f"{summary['dp_epsilon_spent']:.6g} in total, of a budget of {privacy['epsilon_total']:.6g}, "
        "for adding or removing one record."
    )
    return [f"{spent} {privacy_limits(summary)}"]
