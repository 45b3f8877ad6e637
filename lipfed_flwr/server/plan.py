"""What the checks before training settle. Beyond `checks.py`, it tries the model and the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, InstanceOf

from lipfed_flwr.config import catalog
from lipfed_flwr.config.checksums import code_checksums
from lipfed_flwr.config.resolve import PATH_SETTINGS, require_data
from lipfed_flwr.config.sections import DataSettings, SeedSettings, SplitSettings, TableSettings
from lipfed_flwr.config.settings import Settings, names_in
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Weights
from lipfed_flwr.core.version import __version__
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.methods import flower_rules
from lipfed_flwr.methods.composition import (
    build_rule,
    build_strategy,
    check_can_be_summed,
    load_parts,
    traits_of,
    with_client_weights,
)
from lipfed_flwr.methods.declarations import Regression, Traits, check_suits_run, warn_of_unused
from lipfed_flwr.methods.fedavg import FedAvg, Setup
from lipfed_flwr.methods.method import Method
from lipfed_flwr.server.checks import check_fits_data, check_part
from lipfed_flwr.server.first_model import check_rows_are_new, first_model
from lipfed_flwr.server.strategy import first_config
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage.checkpoints import Checkpoints
from lipfed_flwr.storage.resuming import check_can_go_on
from lipfed_flwr.storage.run_folder import CHECKPOINTS, SETTINGS, read_summary, stored_task
from lipfed_flwr.storage.settings_file import read_settings_file
from lipfed_flwr.training.schedule import scheduled
from lipfed_flwr.training.weights import Linear, trainable_names

_DECIDE_THE_DATA = names_in(DataSettings, SplitSettings, TableSettings, SeedSettings)


@dataclass(frozen=True)
class Plan:
    """A run that has passed its checks."""

    settings: Settings
    task: Task
    problems: list[Problem]
    resumes: bool
    """Whether to go on with a run that the folder may hold."""
    training_bytes: int
    code: dict[str, str] = field(default_factory=dict)
    """The versions that decide a result, and checksums of the user's own code."""
    rows: int | None = None
    """How many rows the data has, if it is a table and was opened here."""
    frozen: list[str] = field(default_factory=list)
    """The entries of the state dict that do not train, and so do not travel."""
    stack_size: int = 1
    """How many clients of a simulation train in one step."""
    data: Annotated[InstanceOf[FederatedData] | None, Field(exclude=True)] = field(
        default=None, compare=False, repr=False
    )
    """The data as it was opened for the checks. A sweep's plans have none, to spare memory."""

    @property
    def stacks(self) -> int:
        """How many workers the run can keep busy."""
        return math.ceil(len(self.task.clients) / self.stack_size)

    def setup(self, group_sizes: NDArray[np.int64], first: Weights | None = None) -> Setup:
        first = first or first_model(self.settings, self.task)
        model, _ = _as_trained(self.settings, self.task, first)
        frozen, trainable = set(self.frozen), trainable_names(model)
        weights = {name: array for name, array in first.items() if name not in frozen}
        return with_client_weights(Setup(self.settings, self.task, weights, trainable, group_sizes))


def _as_trained(settings: Settings, task: Task, first: Weights) -> tuple[Any, Task]:
    if catalog.is_exact(settings.method):
        return Linear(first), task
    from lipfed_flwr.server.model_trial import as_trained

    return as_trained(settings, task, first)


def make_plans(runs: Sequence[Settings], console: Console, resumes: bool = False) -> list[Plan]:
    """Check each run's method, data and model, cheapest first. Writes only to the data cache."""
    for settings in runs:
        require_data(settings)
        load_parts(settings.method)
        if catalog.is_exact(settings.method):
            Regression.check_settings(settings)
        elif not settings.ray_address:
            from lipfed_flwr.training.device import choose_device

            choose_device(settings.device)
    opened: dict[str, tuple[Task, list[Problem], int | None]] = {}
    plans = []
    for settings in runs:
        stored = stored_task(settings.folder) if resumes else None
        if stored and settings.stack_clients is None:  # the run may have timed both ways
            timed = read_settings_file(settings.folder / SETTINGS).get("stack_clients", "auto")
            settings = settings.changed(stack_clients=None if timed == "auto" else timed)
        deciding = settings.model_dump_json(include=_DECIDE_THE_DATA)
        data_key = f"{settings.is_private} {deciding} {stored} {settings.start_from}"
        data_key += f" {catalog.is_exact(settings.method)}"  # its numbers are not clipped
        data_key += f" {settings.text_column and settings.model}"  # it may have tokens of its own
        if data_key not in opened:
            data_console = console.for_one_run()
            data = open_data(settings, data_console)
            task = data.resumed_task(stored) if stored else data.task()
            if settings.start_from and not stored:
                data_console.warn(*check_rows_are_new(settings, task, data))
            opened[data_key] = task, data_console.problems, data.num_rows
        task, problems, rows = opened[data_key]
        kept = [] if settings.is_private else problems  # they hold exact counts
        plan = plan_run(settings, task, console.for_one_run(kept), resumes)
        # The clients call a user's function again, which shows whether it repeats itself.
        is_reused = len(runs) == 1 and not catalog.DATASETS[settings.dataset].is_function
        is_partly_frozen = plan.frozen and not settings.freeze_backbone
        if not (catalog.is_exact(settings.method) or is_partly_frozen):
            from lipfed_flwr.server.model_trial import choose_stacks

            chosen, size = choose_stacks(plan.settings, task, plan.training_bytes)
            needed = size * plan.training_bytes
            plan = replace(plan, settings=chosen, stack_size=size, training_bytes=needed)
        plans.append(replace(plan, rows=rows, data=data if is_reused else None))
    return plans


def plan_run(settings: Settings, task: Task, console: Console, resumes: bool = False) -> Plan:
    """Check what remains once the data is open."""
    settings, needed, frozen = check_fits_data(settings, task, console), 0, list[str]()
    if not catalog.is_exact(settings.method):
        from lipfed_flwr.server.model_trial import check_model

        needed, frozen = check_model(settings, task)
    plan = Plan(settings, task, [], resumes, needed, _code(settings), frozen=frozen)
    _check_method(plan, console)
    if resumes:
        _check_can_resume(settings, task, console)
    return replace(plan, problems=console.problems)


def without_paths(settings: Settings) -> Settings:
    """Return the settings as deployed nodes get them. They learn only that there is a schema."""
    schema = settings.schema_file and Path(settings.schema_file).name
    return settings.changed(**dict.fromkeys(PATH_SETTINGS) | {"schema_file": schema})


def _code(settings: Settings) -> dict[str, str]:
    versions = {"lipfed-flwr": __version__, "PyTorch": metadata.version("torch")}
    return versions | code_checksums([settings.model, *settings.method.split("+")])


def _check_can_resume(settings: Settings, task: Task, console: Console) -> None:
    path = settings.folder
    if (stored := stored_task(path)) is None:
        return
    check_can_go_on(settings)
    if stored != task:
        raise InputError(
            f"The data has changed since the run in {path} began: its "
            f"{'items' if task.checksum else 'sites, labels or columns'} are not the same. "
            "Restore the data, or start a new run."
        )
    latest = Checkpoints(path).latest(warn=lambda text: None)
    if latest is None and read_summary(path)["rounds_completed"]:
        raise InputError(f"{path / CHECKPOINTS} is empty or gone. Restore it, or start a new run.")
    if latest and latest[0].round > settings.rounds:
        raise InputError(f"The run in {path} has trained {latest[0].round} rounds. Raise rounds.")
    if warning := migrations.warning_on_resuming(settings):
        console.warn(warning)
    done, length = latest[0].round if latest else 0, read_settings_file(path / SETTINGS)["rounds"]
    rates = {
        scheduled(each, done).learning_rate for each in (settings, settings.changed(rounds=length))
    }
    if len(rates) > 1:
        console.warn(
            f"The learning rate fell as in a run of {length} rounds, and from round {done + 1} falls as "
            f"in one of {settings.rounds}. So a new run of that length would differ from this one."
        )


def _check_method(plan: Plan, console: Console) -> None:
    settings, task = plan.settings, plan.task
    parts = load_parts(settings.method)
    check_suits_run(map(traits_of, parts), settings.is_private, settings.optimizer)
    if settings.secure_aggregation:
        check_can_be_summed(settings.method)
    first = first_model(settings, task)
    try:
        for part in parts:
            check_part(part, settings, task, console)
            if part._overrides("check_model") or part._overrides("own_parameters"):
                _check_on_model(part, plan, first, console)  # a model can take long to build
        sizes = np.ones((len(task.clients), len(task.groups)), dtype=np.int64)
        build_strategy(setup := plan.setup(sizes, first))
        _check_rule(setup, parts, console)
    except InputError:
        raise
    except Exception as error:  # a user's method can raise anything
        raise InputError(
            f"The method '{settings.method}' cannot be set up: {type(error).__name__}: {error}. "
            "A subclass of lipfed_flwr.FedAvg is built from a Setup, and any other Strategy from "
            "no arguments but initial_parameters. Give it others with functools.partial."
        ) from error


def _check_rule(setup: Setup, parts: Sequence[type[Method]], console: Console) -> None:
    rule = build_rule(setup)
    traits = Traits(
        type(rule).__name__,
        takes_server_momentum=flower_rules.takes_momentum(rule),
        takes_site_weights=flower_rules.takes_weights(rule),
    )
    warn_of_unused(traits, setup.settings, console.warn)
    if not isinstance(rule, FedAvg):
        is_alone = any(issubclass(part, flower_rules.Alone) for part in parts)
        # A method of the user's own may read what the Strategy sends.
        is_unread = is_alone and setup.settings.method.count(":") == 1
        flower_rules.check(
            rule, setup, first_config(rule, setup) if is_unread else (), console.warn
        )


def _check_on_model(part: type[Method], plan: Plan, first: Weights, console: Console) -> None:
    settings = plan.settings
    model, task = _as_trained(settings, plan.task, first)
    part.check_model(model, settings, task, console.warn)
    if part._overrides("own_parameters") and set(part.own_parameters(model)) <= set(plan.frozen):
        console.warn(
            f"The model '{settings.model}' trains none of the layers that {part.__name__} keeps at each "
            f"site, so {part.__name__} changes nothing here."
        )
