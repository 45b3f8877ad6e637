"""The ranges in which `lipfed tune` searches: the learning rate's, and those in `Options`."""

from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from lipfed_flwr.config.fields import is_switch, literals_of, plain, spelled
from lipfed_flwr.config.options import own_fields
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.text import METRIC_TITLES

LEARNING_RATE_FACTOR = 30
OBJECTIVES = ("balanced", "balanced-accuracy", "auc", *map(spelled, METRIC_TITLES))
"""The default comes first. `metrics/objectives.py` works them out."""


@dataclass(frozen=True)
class Search:
    """Marks a field of a method's `Options` for `lipfed tune`.

    Args:
        low, high: The ends of a number's range. A bool or a `Literal` takes neither.
        log: Search on a logarithmic scale.

    Example:
        strength: Annotated[float, Search(1e-4, 1, log=True)] = 0.001
    """

    low: float | None = None
    high: float | None = None
    log: bool = False


class Range(BaseModel):
    """A checked `Search`. `values` has the two ends, or all the choices."""

    values: list[Any]
    is_choice: bool = False
    log: bool = False

    def __contains__(self, value: Any) -> bool:
        if self.is_choice:
            return value in self.values
        return isinstance(value, int | float) and self.values[0] <= value <= self.values[1]

    def __str__(self) -> str:
        if self.is_choice:
            return " or ".join(map(plain, self.values))
        return f"{self.values[0]:g} to {self.values[1]:g}{' (log)' if self.log else ''}"


def ranges_of(method: str, learning_rate: float) -> dict[str, Range]:
    """Return the ranges of all the parts of a method, and one around the default learning rate."""
    ends = learning_rate / LEARNING_RATE_FACTOR, learning_rate * LEARNING_RATE_FACTOR
    ranges = {"learning-rate": Range(values=[rounded(end) for end in ends], log=True)}
    for name, field in sorted(own_fields(method).items()):
        if search := search_of(field):
            ranges[spelled(name)] = checked_range(name, field, search)
    return ranges


def search_of(field: FieldInfo) -> Search | None:
    members = (getattr(member, "__metadata__", ()) for member in get_args(field.annotation))
    marks = [*field.metadata, *(mark for each in members for mark in each)]
    return next((mark for mark in marks if isinstance(mark, Search)), None)


def checked_range(name: str, field: FieldInfo, search: Search) -> Range:
    choices = [False, True] if is_switch(field) else list(literals_of(field))
    if choices and search == Search():
        return Range(values=choices, is_choice=True)
    kind = int if _takes(field.annotation, int) and not _takes(field.annotation, float) else float
    low, high = search.low, search.high
    if not choices and isinstance(low, int | float) and isinstance(high, int | float):
        is_usable = (0 if search.log else -1e300) < low < high < 1e300
        if is_usable and (kind(low), kind(high)) == (low, high):
            return Range(values=[kind(low), kind(high)], log=search.log)
    raise InputError(
        f"{spelled(name)} cannot be searched with {search}. A number needs low below high, both of "
        "its own type, and above 0 with log. A bool or a Literal takes Search() alone."
    )


def _takes(annotation: Any, kind: type) -> bool:
    return annotation is kind or any(_takes(member, kind) for member in get_args(annotation))


def rounded(value: float) -> float:
    """Keep three digits, so that a table shows exactly what was trained with."""
    return float(f"{value:.3g}")
