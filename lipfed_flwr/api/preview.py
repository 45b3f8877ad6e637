"""`--dry-run`: what was understood of the data, without training."""

from pathlib import Path

import numpy as np

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.schema import CategoryColumn, NumberColumn, Schema
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.privacy.advice import drowning_warning
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.reporting.tables import Table
from lipfed_flwr.reporting.terminal import grid_text, table_text
from lipfed_flwr.server.participants import statistics_asked_for
from lipfed_flwr.server.plan import plan_run
from lipfed_flwr.training.device import choose_device


def preview(settings: Settings, save_schema: Path | None, console: Console) -> None:
    """Make every check that a run makes, and describe the sites, labels, columns and subgroups."""
    if save_schema and save_schema.exists():
        raise InputError(f"{save_schema} exists already. Choose another name for the schema.")
    choose_device(settings.device)
    data = open_data(settings, console)
    plan = plan_run(settings, data.task(), console)
    task = plan.task
    if save_schema and not task.table:
        raise InputError("Only a table has a schema. Leave out save-schema.")

    console.say(f"\nSites ({len(task.clients)}): {listing(task.clients, most=100)}")
    console.say(f"Labels ({len(task.labels)}): {listing(task.labels, most=100)}")
    if task.table:
        console.say(f"\n{table_text(_columns(task.table))}")
    else:
        channels, height, width = task.input_shape
        console.say(f"Images: {width} x {height}, {'grey' if channels == 1 else 'colour'}")

    train, held = (
        np.array(
            [
                data.examples(task, k, split).group_sizes(len(task.groups))
                for k in range(len(task.clients))
            ]
        )
        for split in ("train", "evaluate")
    )
    is_small = (held < settings.min_subgroup_size) & (train + held > 0)
    cells = [
        [f"{a}+{b}{'*' * small}" for a, b, small in zip(*row, strict=True)]
        + [f"{row[0].sum()}+{row[1].sum()}"]
        for row in zip(train, held, is_small.tolist(), strict=True)
    ]
    caption = f"Examples per subgroup, as training+{settings.evaluate_on}."
    if is_small.any():
        caption += (
            f" * is too small to judge: under {settings.min_subgroup_size} (min-subgroup-size)."
        )
    console.say(f"\n{grid_text(caption, task.clients, [*task.groups, 'All'], cells)}\n")

    if budget := Budget.of(settings):
        console.say(f"Privacy: {budget}.")
        asked = statistics_asked_for(plan.setup(train))
        if warning := drowning_warning(settings, budget, train, asked):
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
    caption = f"{len(rows)} columns make {schema.width} features."
    return Table(caption, ["Column", "Type", "Values"], rows, name_columns=3)


def _details(rule: NumberColumn | CategoryColumn) -> str:
    if isinstance(rule, CategoryColumn):
        return listing([value or "(missing)" for value in rule.values], most=6) or "not used"
    text = f"mean {rule.mean:.5g}, std {rule.std:.5g}"
    if rule.type == "date":
        text = f"mean {np.datetime64(round(rule.mean), 'D')}, std {rule.std:.0f} days"
    return text + ", some missing" * rule.missing
