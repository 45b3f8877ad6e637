"""`lipfed_flwr.tune`: an equal search for every method, then a sweep of the winners."""

import os
from collections.abc import Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipfed_flwr.api.sweeps import layout as layouts
from lipfed_flwr.api.sweeps.compare import SWEEP_FILES, compare
from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.resolve import core_settings, is_unset, resolve_settings, sweep_folder
from lipfed_flwr.config.search import OBJECTIVES, ranges_of
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, suggestion
from lipfed_flwr.core.extras import require_extra
from lipfed_flwr.data.tables.frames import takes_frames
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.resuming import (
    Resume,
    folder_to_resume,
    refused_changes,
    relocated,
    saying_how_to_continue,
)
from lipfed_flwr.storage.sweep_layout import Tuning

if TYPE_CHECKING:
    from lipfed_flwr.api.results import Sweep
    from lipfed_flwr.api.simulate import OnRound

DEFAULT_TRIALS, _FIRST_TUNING_SEED = 20, 100
_BRING_THEIR_TEST_SET = ("sample", "mnist", "fashion-mnist", "fer2013")
_TUNING_FILES = (*SWEEP_FILES, *folder.RUN_FOLDERS, folder.SWEEP, folder.TUNING, folder.TRIALS)


@takes_frames
def tune(
    file: str | os.PathLike[str] | None = None,
    /,
    *,
    methods: str | Iterable[Any] | None = None,
    trials: int | None = None,
    seeds: str | Iterable[int] | None = None,
    objective: str | None = None,
    tuning_seeds: str | Iterable[int] | None = None,
    method_settings: layouts.MethodSettings = None,
    on_round: "OnRound | None" = None,
    resume: Resume = False,
    quiet: bool = False,
    **settings: Any,
) -> "Sweep":
    """Give each method the same number of trials on validation data, and compare the winners.

    It searches the learning rate and each `Search` in a method's `Options`, except for settings
    that are given. Called again with the same `out`, it goes on where it stopped.

    Args:
        file, methods, seeds, method_settings, on_round, resume, quiet, **settings: As for
            `compare`. `seeds` are those of the winners' runs on test data.
        trials: How many each method gets, 20 by default. The first is its defaults.
        objective: What the choice goes by. The default, "balanced", is halfway between the mean
            site's balanced accuracy and the worst site's.
        tuning_seeds: A trial's score is the mean over these. By default one, 100.

    Returns:
        The winners' sweep. Its `trials` has what was tried and chosen.

    Raises:
        InputError: A setting or a file cannot be used. Nothing was trained.
        RunError: The machine stopped a trial, or the objective cannot be measured. A trial that
            diverges raises nothing.

    Example:
        lipfed_flwr.tune(methods=["fedavg", "lipfed"], trials=10, seeds=[0, 1]).trials
    """
    console = Console.for_user(quiet)
    given = {k: v for k, v in layouts.shared_settings(file, settings).items() if not is_unset(v)}
    resumed = folder_to_resume(resume, given, folder.TUNING)
    path = resumed or sweep_folder("tune", given)
    stored = Tuning.read(path)

    plan: dict[str, Any] = stored.model_dump() if stored and resumed else {}
    own = [plan.get("method_settings"), given.pop("method_settings", None), method_settings]
    search_by = {"trials": trials, "objective": objective, "tuning_seeds": tuning_seeds}
    plan |= {name: given.pop(name) for name in search_by if name in given}
    arguments = search_by | {"methods": methods, "seeds": seeds}
    plan |= {name: value for name, value in arguments.items() if value is not None}
    if stored:  # the default would follow the seeds, which may grow
        plan.setdefault("tuning_seeds", stored.tuning_seeds)
    tuning = _checked(plan, own, relocated(plan.get("settings", {}), path) | given)
    require_extra("tune", "Tuning")

    from lipfed_flwr.api.sweeps.trials import Trials  # late, so that a refusal need not wait
    from lipfed_flwr.reporting.tuning import plan_lines

    search = Trials(tuning, path, console, on_round)
    if not stored:
        folder.check_free(path, _TUNING_FILES)
        search.check()
    with folder.locked(path, "search"):
        if stored := Tuning.read(path):
            _check_continues(path, stored, tuning)
            tuning.tried = stored.tried
            search.check()
        console.say("\n".join([f"Tuning folder: {path}", *plan_lines(tuning)]))
        with saying_how_to_continue("tune", path / folder.TUNING, tuning.settings.get("data")):
            tuning.write(path)
            search.run()
    winners = partial(compare, on_round=on_round, quiet=quiet)
    if (path / folder.SWEEP).exists():  # `compare` may have added to it
        given = {k: v for k, v in given.items() if k not in ("method", "seed", "out")}
        return winners(resume=path, seeds=seeds and tuning.seeds, **given)
    console.say("\nThe winners now run on test data.")
    chosen = {method: tuning.chosen(method) for method in tuning.methods}
    return winners(
        methods=[*chosen], seeds=tuning.seeds, method_settings=chosen, out=path, **tuning.settings
    )


def _checked(plan: dict[str, Any], own: list[Any], given: dict[str, Any]) -> Tuning:
    trials, objective = plan.get("trials", DEFAULT_TRIALS), plan.get("objective", OBJECTIVES[0])
    if not str(trials).isdecimal() or int(trials) < 1:
        raise InputError(f"Bad value for trials: {trials!r}. It should be a whole number from 1.")
    if (objective := spelled(str(objective))) not in OBJECTIVES:
        raise InputError(f"Unknown objective '{objective}'. {suggestion(objective, OBJECTIVES)}")
    given = _with_one_split(given)
    layout = layouts.make_layout(plan.get("methods"), plan.get("seeds"), {}, own, given)
    unreported = next(seed for seed in count(_FIRST_TUNING_SEED) if seed not in layout.seeds)
    tuning_seeds = layouts.seed_numbers(plan.get("tuning_seeds", [unreported]))
    layouts.check_distinct("tuning-seeds", tuning_seeds)
    layouts.check_size(len(layout.methods) * int(trials) * len(tuning_seeds))
    settings = {name: v for name, v in layout.settings[""].items() if name in map(spelled, given)}
    ranges = {}
    for method in layout.methods:
        fixed = settings | layout.method_settings.get(method, {})
        rate = layout.table(method, "")["learning-rate"]
        declared = {} if is_exact(method) else ranges_of(method, rate)
        ranges[method] = {name: each for name, each in declared.items() if name not in fixed}
    if not any(ranges.values()):
        raise InputError(
            "Nothing is left to search: a setting that you give, such as learning-rate, is fixed, "
            "and regression and mixed need no tuning. Use `lipfed compare`."
        )
    return Tuning(
        methods=layout.methods,
        seeds=layout.seeds,
        tuning_seeds=tuning_seeds,
        trials=int(trials),
        objective=objective,
        settings=settings,
        method_settings=layout.method_settings,
        ranges=ranges,
    )


def _with_one_split(given: dict[str, Any]) -> dict[str, Any]:
    """Make sure that no run's test row is among a trial's training or validation rows."""
    if "vary" in given:
        raise InputError("vary goes with `lipfed compare`. Tune once for each value.")
    settings = core_settings(given)
    if settings.is_private:
        raise InputError(
            "Tuning cannot keep to a privacy budget: every trial would spend it again, and would "
            "give exact scores of validation rows, which the winners then train on. Tune without it "
            "on other data, and give the values to `lipfed compare` with --method-settings."
        )
    if settings.folds:
        raise InputError(
            "With folds every row is tested, so none is left to tune on. Leave it out."
        )
    if settings.evaluate_on != "test":
        raise InputError("Trials score validation data, winners test data. Leave out evaluate-on.")
    return given if settings.dataset in _BRING_THEIR_TEST_SET else {"split_seed": 0} | given


def _check_continues(path: Path, old: Tuning, new: Tuning) -> None:
    """Only seeds may be added. A search that grew after the test results would have learnt from them."""
    changes = [
        f"{spelled(name)} was {getattr(old, name)} and is now {getattr(new, name)}"
        for name in ("methods", "trials", "objective", "tuning_seeds", "method_settings")
        if getattr(old, name) != getattr(new, name)
    ]
    if not changes:
        before, now = (resolve_settings(each.settings, each.methods) for each in (old, new))
        changes = refused_changes(before, now, may_grow=False)
        if not changes and old.ranges != new.ranges:
            changes = ["the ranges to search are not the same"]
    if changes:
        causes = "; ".join(changes).replace(", which needs --resume", "")
        raise InputError(
            f"{path} holds a search with other settings: {causes}. Repeat the earlier command, to "
            "which you may add seeds, or choose another out."
        )
