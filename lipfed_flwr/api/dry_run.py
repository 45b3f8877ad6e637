"""`lipfed_flwr.dry_run`: what was understood of the data, without training."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.schema import CategoryColumn, NumberColumn, Schema
from lipfed_flwr.core.task import NGRAMS
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.tables.frames import takes_frames
from lipfed_flwr.methods.declarations import declared_risks, remedy_for_noisy_variances
from lipfed_flwr.privacy.budget import Budget, noise_warning, outside_the_guarantee
from lipfed_flwr.reporting.sites.terms import counted
from lipfed_flwr.reporting.tables import Table
from lipfed_flwr.reporting.terminal import grid_text, table_text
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
    resolved = resolve_settings(given_settings(file, settings))
    if resolved.out:
        check_free(resolved.folder)
    _preview(resolved, Path(save_schema).expanduser() if save_schema else None, Console())


def _preview(settings: Settings, save_schema: Path | None, console: Console) -> None:
    if save_schema and save_schema.exists():
        raise InputError(f"{save_schema} exists already. Choose another name for the schema.")
    data, plan = open_data(settings, console), None
    if needs_a_trial(settings, task := data.task()):
        from lipfed_flwr.server.plan import plan_run  # these import PyTorch
        from lipfed_flwr.server.strategy import statistics_asked_for
        from lipfed_flwr.training.device import choose_device

        choose_device(settings.device)
        plan = plan_run(settings, task, console)
    else:
        check_as_declared(settings, task, console)
    if save_schema and not task.table:
        raise InputError("Only a table has a schema. Leave out save-schema.")

    console.say(f"\nSites ({len(task.clients)}): {listing(task.clients, most=100)}")
    if task.held_out or task.turns:
        console.say(f"Held out: {listing(task.held_out, most=100) or 'each in turn'}")
    console.say(f"Labels ({len(task.labels)}): {listing(task.labels, most=100)}")
    if task.text:
        form = "hashed character n-grams" if task.text == NGRAMS else "tokens at most"
        console.say(
            f"The model sees only '{settings.text_column}', as {task.input_shape[0]:,} {form}."
        )
    elif settings.dataset == "audio":
        console.say("Clips: {1} log-mel bands in {2} stretches of time".format(*task.input_shape))
    elif task.table:
        console.say(f"\n{table_text(_columns(task.table))}")
    elif len(task.input_shape) == 1:
        console.say(f"Features: {task.input_shape[0]}")
    else:
        channels, height, width = task.input_shape
        kind = {1: "grey", 3: "colour"}.get(channels, f"{channels} channels")
        console.say(f"Images: {width} x {height}, {kind}")
        if task.pixel_range:
            console.say("Over 8 bits: {:g} is black and {:g} is white".format(*task.pixel_range))

    train, held = (
        np.array(
            [
                data.examples(task, k, split).group_sizes(len(task.groups))
                for k in console.progress(range(len(task.sites)), "Counting examples")
            ]
        )
        for split in ("train", "evaluate")
    )
    scored = train if task.turns else held
    is_small = (
        (scored < settings.min_subgroup_size)
        & (train + held > 0)
        & scored.any(axis=1, keepdims=True)
    )
    cells = [
        [f"{a}+{b}{'*' if small else ''}" for a, b, small in zip(*row, strict=True)]
        + [f"{row[0].sum()}+{row[1].sum()}"]
        for row in zip(train, held, is_small.tolist(), strict=True)
    ]
    caption = f"Examples per subgroup, as training+{settings.evaluate_on}."
    if is_small.any():
        caption += (
            f" * is too small to judge: under {settings.min_subgroup_size} (min-subgroup-size)."
        )
    console.say(f"\n{grid_text(caption, task.sites, [*task.groups, 'All'], cells)}\n")

    if budget := Budget.of(settings):
        train = train[: len(task.clients)]
        console.say(f"Privacy: {budget}. {outside_the_guarantee(settings)}")
        if plan:
            asked = statistics_asked_for(plan.setup(train))
        else:
            asked = declared_risks(settings, len(task.labels))
        remedy = remedy_for_noisy_variances(settings)
        if warning := noise_warning(settings, budget, train, asked, remedy):
            console.warn(warning)
    if save_schema and task.table:
        try:
            with save_schema.open("x", encoding="utf-8") as file:
                file.write(task.table.to_toml())
        except OSError as error:
            raise InputError(f"Cannot write {save_schema}: {error.strerror}.") from None
        console.say(f"Saved the schema as {save_schema}")
    console.say("This was a dry run. Nothing was trained.")


def _columns(schema: Schema) -> Table:
    rows = [[name, rule.type, _details(rule)] for name, rule in schema.columns.items()]
    caption = (
        f"The model gets {counted(schema.width, 'feature')} from {counted(len(rows), 'column')}."
    )
    return Table(caption, ["Column", "Type", "Values"], rows, name_columns=3)


def _details(rule: NumberColumn | CategoryColumn) -> str:
    if isinstance(rule, CategoryColumn):
        return listing([value or "(missing)" for value in rule.values], most=6) or "not used"
    text = f"mean {rule.mean:.5g}, std {rule.std:.5g}"
    if rule.unit:
        text += f", in {rule.unit}"
    if rule.type == "date":
        text = f"mean {np.datetime64(round(rule.mean), 'D')}, std {rule.std:.0f} days"
    return f"{text}, some missing" if rule.missing else text
