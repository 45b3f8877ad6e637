"""`lipfed_flwr.dry_run`: what was understood of the data, without training."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.schema import CategoryColumn, NumberColumn
from lipfed_flwr.core.task import NGRAMS, Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.tables.frames import takes_frames
from lipfed_flwr.methods.declarations import declared_risks, remedy_for_noisy_variances
from lipfed_flwr.privacy.budget import Budget, noise_warning, outside_the_guarantee
from lipfed_flwr.reporting.document import Table
from lipfed_flwr.reporting.terminal import table_text
from lipfed_flwr.reporting.words import counted
from lipfed_flwr.server.checks import check_as_declared, needs_a_trial
from lipfed_flwr.storage.run_folder import check_free
from lipfed_flwr.storage.settings_file import given_settings


@takes_frames
def dry_run(
    file: str | os.PathLike[str] | None = None,
    /,
    *,
    save_schema: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> None:
    """Check the settings and the data as `run` does, and print what was understood. Train nothing.

    Args:
        file, **settings: As for `run`.
        save_schema: A new file for a table's preprocessing, to edit and pass as `schema_file`.

    Raises:
        InputError: A setting or a file cannot be used.

    Example:
        lipfed_flwr.dry_run(dataset="table", data="sites/", label="outcome")
    """
    resolved, console = resolve_settings(given_settings(file, settings)), Console()
    schema_file = Path(save_schema).expanduser() if save_schema else None
    is_its_own = file and Path(file).expanduser().resolve().parent == resolved.folder.resolve()
    if resolved.out and not is_its_own:  # a run's settings.toml names that run's folder
        check_free(resolved.folder)
    if schema_file and schema_file.exists():
        raise InputError(f"{schema_file} exists already. Choose another name for the schema.")
    data = open_data(resolved, console)
    task, plan = data.task(), None
    if needs_a_trial(resolved, task):
        from lipfed_flwr.server.plan import plan_run  # these import PyTorch
        from lipfed_flwr.server.strategy import statistics_asked_for
        from lipfed_flwr.training.device import choose_device

        choose_device(resolved.device)
        plan = plan_run(resolved, task, console)
    else:
        check_as_declared(resolved, task, console)
    if schema_file and not task.table:
        raise InputError("Only a table has a schema. Leave out save-schema.")

    console.say(f"\nSites ({len(task.clients)}): {listing(task.clients, most=100)}")
    if task.held_out or task.turns:
        console.say(f"Held out: {listing(task.held_out, most=100) or 'each in turn'}")
    console.say(f"Labels ({len(task.labels)}): {listing(task.labels, most=100)}")
    console.say(_inputs(resolved, task))
    train, held = np.zeros((2, len(task.sites), len(task.groups)), np.int64)
    for k in console.progress(range(len(task.sites)), "Counting examples"):
        train[k] = data.examples(task, k, "train").group_sizes(len(task.groups))
        held[k] = data.examples(task, k, "evaluate").group_sizes(len(task.groups))
    console.say(f"\n{_subgroups(resolved, task, train, held)}\n")

    if budget := Budget.of(resolved):
        train = train[: len(task.clients)]
        console.say(f"Privacy: {budget}. {outside_the_guarantee(resolved)}")
        if plan:
            asked = statistics_asked_for(plan.setup(train))
        else:
            asked = declared_risks(resolved, len(task.labels))
        remedy = remedy_for_noisy_variances(resolved)
        if warning := noise_warning(resolved, budget, train, asked, remedy):
            console.warn(warning)
    if schema_file and task.table:
        try:
            with schema_file.open("x", encoding="utf-8") as new:
                new.write(task.table.to_toml())
        except OSError as error:
            raise InputError(f"Cannot write {schema_file}: {error.strerror}.") from None
        console.say(f"Saved the schema as {schema_file}")
    console.say("This was a dry run. Nothing was trained.")


def _subgroups(settings: Settings, task: Task, train: Indices, held: Indices) -> str:
    scored, least = train if task.turns else held, settings.min_subgroup_size
    is_small = (scored < least) & (train + held > 0) & scored.any(axis=1, keepdims=True)
    cells = [
        [f"{a}+{b}{'*' if small else ''}" for a, b, small in zip(*row, strict=True)]
        + [f"{row[0].sum()}+{row[1].sum()}"]
        for row in zip(train, held, is_small.tolist(), strict=True)
    ]
    caption = f"Examples per subgroup, as training+{settings.evaluate_on}."
    if is_small.any():
        caption += f" * is too small to judge: under {least} (min-subgroup-size)."
    rows = [[site, *row] for site, row in zip(task.sites, cells, strict=True)]
    return table_text(Table(caption, ["Client", *task.groups, "All"], rows))


def _inputs(settings: Settings, task: Task) -> str:
    shape = task.input_shape
    if task.text:
        form = "hashed character n-grams" if task.text == NGRAMS else "tokens at most"
        return f"The model sees only '{settings.text_column}', as {shape[0]:,} {form}."
    if task.table:
        rows = [[name, rule.type, _details(rule)] for name, rule in task.table.columns.items()]
        sizes = counted(task.table.width, "feature"), counted(len(rows), "column")
        caption = "The model gets {} from {}.".format(*sizes)
        return "\n" + table_text(Table(caption, ["Column", "Type", "Values"], rows, name_columns=3))
    if len(shape) == 1:
        return f"Features: {shape[0]}"
    if settings.dataset == "audio":
        return f"Clips: {shape[1]} log-mel bands in {shape[2]} stretches of time"
    kind = {1: "grey", 3: "colour"}.get(shape[0], f"{shape[0]} channels")
    text = f"Images: {shape[2]} x {shape[1]}, {kind}"
    if task.pixel_range:
        text += "\nOver 8 bits: {:g} is black and {:g} is white".format(*task.pixel_range)
    return text


def _details(rule: NumberColumn | CategoryColumn) -> str:
    if isinstance(rule, CategoryColumn):
        return listing([value or "(missing)" for value in rule.values], most=6) or "not used"
    text = f"mean {rule.mean:.5g}, std {rule.std:.5g}"
    if rule.unit:
        text += f", in {rule.unit}"
    if rule.type == "date":
        text = f"mean {np.datetime64(round(rule.mean), 'D')}, std {rule.std:.0f} days"
    return f"{text}, some missing" if rule.missing else text
