"""Proposing, training and scoring the trials of `lipfed tune`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from lipfed_flwr.api.results import Run
from lipfed_flwr.api.simulate import OnRound, check_same_code, check_same_data, simulate
from lipfed_flwr.api.sweeps.layout import run_settings
from lipfed_flwr.config.search import Range, rounded
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, MachineError, RunError, clients_named
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.core.text import METRIC_TITLES
from lipfed_flwr.metrics.objectives import is_constant, score
from lipfed_flwr.reporting.tuning import trial_line
from lipfed_flwr.server.plan import make_plans
from lipfed_flwr.storage.migrations import check_rules_are_not_mixed
from lipfed_flwr.storage.resuming import resume_command
from lipfed_flwr.storage.run_folder import SWEEP, TRIALS
from lipfed_flwr.storage.sweep_layout import Slot, Table, Trial, Tuning, folder_name

_TRIALS_BEFORE_LEARNING = 5
_QUIET = Console.for_user(quiet=True)


@dataclass
class Trials:
    tuning: Tuning
    path: Path
    console: Console
    on_round: OnRound | None

    def check(self) -> None:
        """Refuse now what would stop a trial, or the runs on test data after them all."""
        tuning = self.tuning
        first = [self._settings(method, 1, {}, tuning.tuning_seeds[0]) for method in tuning.methods]
        started = [
            run
            for method, trials in tuning.tried.items()
            for number, trial in enumerate(trials, start=1)
            if trial.score is not None
            for run in self._runs(method, number)
        ]
        if not (self.path / SWEEP).exists():  # then each method's winner is still to run
            winners = [run.changed(out=str(self.path)) for run in first]
            check_rules_are_not_mixed([*started, *winners])
        check_same_code(started)
        check_same_data(started, self.console)
        make_plans([*first, *(run.changed(evaluate_on="test") for run in first)], _QUIET)

    def run(self) -> None:
        """Give every method its first trial, then its second, and so on."""
        tuning = self.tuning
        for number in range(1, tuning.trials + 1):
            pending = {}
            for method in tuning.methods:
                tried = tuning.tried.setdefault(method, [])
                if len(tried) < number and (number == 1 or tuning.ranges[method]):
                    tried.append(Trial(values=self._proposal(method, tried)))
                if len(tried) >= number and not tried[number - 1].is_done:
                    pending[method] = tried[number - 1]
            if pending:
                tuning.write(self.path)
                self.console.say(f"\nTrial {number} of {tuning.trials}")
                self._try(pending, number)
                tuning.write(self.path)
                for method, trial in pending.items():
                    self.console.say(trial_line(tuning, method, number, trial))

    def _proposal(self, method: str, tried: Sequence[Trial]) -> Table:
        """The first trial is the method's defaults."""
        ranges, seed = self.tuning.ranges[method], self.tuning.tuning_seeds[0]
        if tried:
            return propose(ranges, tried, seed)
        defaults = self._settings(method, 1, {}, seed).as_table()
        return {name: defaults[name] for name in ranges}

    def _try(self, trials: dict[str, Trial], number: int) -> None:
        try:
            runs = [run for m in trials if not trials[m].error for run in self._runs(m, number)]
            errors = simulate(runs, self.console, True, on_round=self.on_round, reports=False)
        except InputError:
            if not self._fail_refused(trials, number):
                raise
            return self._try(trials, number)
        for run, failure in zip(runs, errors, strict=True):
            if isinstance(failure, InputError | MachineError):  # these must not cost a trial
                command = resume_command("tune", self.path, run.data)
                raise RunError(f"{failure}\nTo continue: {command}")
            if failure:
                trials[run.method].error = str(failure)
        for method, trial in trials.items():
            if trial.error is None:
                self._score(trial, [Run(run.folder) for run in runs if run.method == method])

    def _fail_refused(self, trials: dict[str, Trial], number: int) -> bool:
        """Fail the trials whose values their method refuses, and tell if there were any."""
        self.check()  # if the defaults no longer pass either, the values are not to blame
        before = [trial.error for trial in trials.values()]
        for method, trial in trials.items():
            try:
                make_plans(self._runs(method, number), _QUIET)
            except InputError as error:
                trial.error = str(error)
        return before != [trial.error for trial in trials.values()]

    def _score(self, trial: Trial, runs: Sequence[Run]) -> None:
        if missing := {name for run in runs for name in run.summary["missing_clients"]}:
            trial.error = f"It went on without {clients_named(sorted(missing))}."
            return

        objective = self.tuning.objective
        trial.score = _mean([score(objective, run.evidence) for run in runs])
        if trial.score is None:
            raise RunError(
                f"The validation data has too few labels, sites or rows for the objective {objective}. "
                "Choose another objective or a lower min-subgroup-size or hide-below, and a new out."
            )
        trial.metrics = {name: _mean([run.metrics[name] for run in runs]) for name in METRIC_TITLES}
        trial.is_constant = any(is_constant(run.evidence) for run in runs)

    def _runs(self, method: str, number: int) -> list[Settings]:
        values = self.tuning.tried[method][number - 1].values
        return [self._settings(method, number, values, s) for s in self.tuning.tuning_seeds]

    def _settings(self, method: str, number: int, values: Table, seed: int) -> Settings:
        tuning = self.tuning
        table = tuning.settings | tuning.method_settings.get(method, {}) | values
        out = self.path / TRIALS / folder_name(method) / f"trial-{number}" / f"seed-{seed}"
        validated = table | {"evaluate-on": "validation"}
        return run_settings(validated, tuning.methods, table, Slot(method, {}, seed), out)


def _mean(values: list[float]) -> float | None:
    return None if np.isnan(values).any() else float(np.mean(values))


def propose(ranges: dict[str, Range], tried: Sequence[Trial], seed: int) -> Table:
    """Ask Optuna's TPE sampler for the next values.

    It is built anew from the trials so far, so there is no state to store. All methods get the
    same seed, and so the same learning rates for as long as it draws at random.
    """
    space = {name: _distribution(each) for name, each in ranges.items()}
    known = [t for t in tried if all(t.values[name] in each for name, each in ranges.items())]
    sampler = optuna.samplers.TPESampler(
        seed=derive_seed(seed, "trial", len(tried)) % 2**32,
        n_startup_trials=_TRIALS_BEFORE_LEARNING - (len(tried) - len(known)),
    )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in known:  # no score is under -1, so failed and constant ones are the worst
            value = -2 if trial.score is None or trial.is_constant else trial.score
            past = optuna.trial.create_trial(params=trial.values, distributions=space, value=value)
            study.add_trial(past)
        values = study.ask(space).params
    finally:
        optuna.logging.set_verbosity(verbosity)
    return {name: _tidy(values[name], each) for name, each in ranges.items()}


def _distribution(each: Range) -> optuna.distributions.BaseDistribution:
    if each.is_choice:
        return CategoricalDistribution(each.values)
    low, high = each.values
    return (IntDistribution if isinstance(low, int) else FloatDistribution)(low, high, each.log)


def _tidy(value: Any, within: Range) -> Any:
    return rounded(value) if isinstance(value, float) and rounded(value) in within else value
