"""What `lipfed tune` tried and chose, as tables and in words."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.text import METRIC_TITLES, MISSING, metric_text
from lipfed_flwr.reporting.document import Cell, Table, Text
from lipfed_flwr.reporting.words import headline_metrics
from lipfed_flwr.storage.sweep_layout import SweepLayout, Trial, Tuning

_SHOWN = headline_metrics(is_crowd=False)


def trials_frame(tuning: Tuning | None) -> pd.DataFrame:
    rows = [
        {"method": method, "trial": number, "status": status, "objective": _objective(trial)}
        | {name: trial.metrics.get(name) for name in METRIC_TITLES}
        | trial.values
        for method, number, status, trial in _trials(tuning)
    ]
    errors = pd.Series([trial.error for *_, trial in _trials(tuning)])
    return pd.DataFrame(rows).assign(error=errors) if rows else pd.DataFrame()


def trials_table(tuning: Tuning) -> Table:
    rows = list[list[Text]]()
    for method, number, status, trial in _trials(tuning):
        objective = Cell(
            metric_text(tuning.objective, _objective(trial)), is_best=status == "chosen"
        )
        figures = (metric_text(name, trial.metrics.get(name)) for name in _SHOWN)
        rows.append([method, str(number), assigned(trial.values), status, objective, *figures])
    header = ["Method", "Trial", "Settings", "Status", "Objective"]
    caption = (
        f"Figures on validation data, with seed {listing(tuning.tuning_seeds)}. The objective is "
        f"{tuning.objective}, and trial 1 has the defaults. The best of many tries is partly luck, so "
        "report the results on test data."
    )
    return Table(caption, header + [METRIC_TITLES[name] for name in _SHOWN], rows, name_columns=4)


def plan_lines(tuning: Tuning) -> list[str]:
    """Say what is searched, and on which split."""
    lines = [
        f"{method}: {', '.join(f'{name} {each}' for name, each in ranges.items())}"
        if ranges
        else f"{method}: nothing is left to search, so it has one trial"
        for method, ranges in tuning.ranges.items()
    ]
    if "split-seed" in tuning.settings:
        lines.append(
            f"All runs share split-seed {tuning.settings['split-seed']}, so no trial sees a test row."
        )
    return lines


def trial_line(tuning: Tuning, method: str, number: int, trial: Trial) -> str:
    result = f"{tuning.objective} {metric_text(tuning.objective, _objective(trial))}"
    result += ", with a constant model" if trial.is_constant else ""
    result = f"failed. {trial.error}" if trial.error else result
    return f"Trial {number} of {method} ({assigned(trial.values)}): {result}"


def tuning_verdict(tuning: Tuning, layout: SweepLayout) -> list[str]:
    """Say how equal the search was, also for a sweep that has gained methods since."""
    best = {method: tuning.best(method) for method in layout.methods}
    tuned = {
        method: trial
        for method, trial in best.items()
        if trial and trial.values and tuning.chosen(method) == layout.method_settings.get(method)
    }
    lines = []
    if tuned:
        lines.append(
            f"The settings of {listing(tuned, most=20)} are the best of {tuning.trials} trials each "
            f"on validation data, by the objective {tuning.objective}."
        )
    if others := [m for m in layout.methods if m not in tuned and not is_exact(m)]:
        lines.append(
            f"Not tuned, so perhaps at a disadvantage: {listing(others, most=20)}. A method is not "
            "if it was added later, had nothing left to search, or failed in every trial."
        )
    if constant := [method for method, trial in tuned.items() if trial.is_constant]:
        lines.append(
            f"No trial of {listing(constant)} did better than always giving one answer. Try "
            "class-weight = balanced, or more rounds."
        )
    return lines


def _trials(tuning: Tuning | None) -> Iterator[tuple[str, int, str, Trial]]:
    """Yield each trial's method, number and status, and the trial."""
    for method, tried in tuning.tried.items() if tuning else ():
        best = tuning and tuning.best(method)
        for number, trial in enumerate(tried, 1):
            status = "failed" if trial.error else "constant" if trial.is_constant else "completed"
            yield method, number, "chosen" if trial is best else status, trial


def _objective(trial: Trial) -> float | None:
    return None if trial.score is None else abs(trial.score)


def assigned(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items()) or MISSING
