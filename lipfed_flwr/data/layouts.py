"""The names of what is scored, from a run's task or from the names that sites found."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from pydantic import BaseModel

from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.schema import MAX_CLASSES
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.grouping import group_names, parse_group_by, values_of
from lipfed_flwr.data.names import key_of, vocabulary
from lipfed_flwr.metrics.layout import Layout


class NamesFound(BaseModel):
    """The labels and `group-by` values that occur in some rows, without their counts."""

    labels: list[str]
    attributes: dict[str, list[str]]


def layout_of(task: Task, positive: str | None) -> Layout:
    attributes = dict(task.attributes)
    if task.table:
        attributes = task.table.groups
    elif task.groups != task.labels and not attributes:  # UTKFace, whose names hold no comma
        pairs = (part.split("=") for group in task.groups for part in group.split(", ")[1:])
        for column, value in dict.fromkeys(map(tuple, pairs)):
            attributes.setdefault(column, []).append(value)
    return Layout(task.clients, task.labels, attributes, positive_index(task.labels, positive))


def agree_on_layout(
    sites: list[str],
    found: Sequence[NamesFound],
    settings: AuditSettings,
    labels: list[str] | None = None,
) -> Layout:
    """`labels` are a run's own. Without them, they are those that were found."""
    labels = labels or vocabulary(Counter(names.labels) for names in found)
    if len(labels) < 2:
        raise InputError(
            f"Every row has the label '{listing(labels)}', and an audit needs at least two. Check "
            "label and label-threshold."
        )
    if len(labels) > MAX_CLASSES:
        raise InputError(
            f"'{settings.label}' has {len(labels):,} values, and the limit is {MAX_CLASSES:,}. Check "
            "label, or set label-threshold to cut a number in two."
        )
    attributes = values_of(parse_group_by(settings.group_by), [names.attributes for names in found])
    group_names(labels, attributes)  # refuses too many
    return Layout(sites, labels, attributes, positive_index(labels, settings.positive))


def positive_index(labels: list[str], positive: str | None) -> int:
    """Return the place of the positive label. Unless it is named, that is the second."""
    if positive is None:
        return 1
    if len(labels) != 2:
        raise InputError(
            f"positive goes with two labels, and there are {len(labels)}: {listing(labels)}. Leave it "
            "out, or correct the labels."
        )
    spellings = [key_of(positive)]
    with suppress(ValueError):
        spellings.append(f"{float(positive):.15g}")
    keys = [key_of(label) for label in labels]
    if not (known := [spelling for spelling in spellings if spelling in keys]):
        raise InputError(
            f"positive is '{positive}', which is no label. Choose from: {listing(labels)}."
        )
    return keys.index(known[0])
