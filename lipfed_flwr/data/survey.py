"""What a site tells the server about its data before round one, so that they can agree on a task."""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum

from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.task import Task


class Kind(IntEnum):
    """What a cell holds. A gap, such as none, and a bound, such as <8, are names except among numbers."""

    MISSING, GAP, NUMBER, DATE, TEXT, BOUND = range(6)


@dataclass
class ColumnProfile:
    """Counts and moments of one column's training rows. `kinds` is keyed by `Kind`."""

    name: str
    kinds: Counter[int]
    distinct: int
    categories: Counter[str] = field(default_factory=Counter)
    numbers: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0
    is_whole: bool = True
    unit: str = ""
    may_be_lists: bool = False
    """Whether cells such as 1,2 could be several answers as well as a number."""
    label_errors: int = 0
    """Rows that the best rule on this column alone gives a wrong label."""
    links: dict[str, float] = field(default_factory=dict)
    """Of two labels, `linked_label`'s correlation with the numbers ("") or with common categories."""
    is_signed: bool = False
    """Whether many of its numbers are negative."""
    is_identifier: bool = False
    has_rare: bool = False
    """Whether it has values that too few people share to be in `categories`."""


@dataclass
class Profile:
    source: str
    columns: dict[str, ColumnProfile]
    rows: int
    people: int
    linked_label: str


@dataclass
class Survey:
    """With privacy on it holds no statistic: only the names of label folders."""

    site: str
    labels: Counter[str] = field(default_factory=Counter)
    """Their training rows. A label that only all rows together allow to name has 0."""
    has_rare_labels: bool = False
    column_names: list[str] = field(default_factory=list)
    profile: Profile | None = None
    """A table's aggregates."""
    attributes: dict[str, Counter[str]] = field(default_factory=dict)
    """Likewise, the values of each `group-by` column."""
    has_split_folders: bool = False
    is_grey: bool = False
    pixel_range: tuple[float, float] | None = None
    """The values that the site's training images of over 8 bits span, if it has any."""
    has_8_bit_images: bool = False
    task: Task | None = None
    """A public image set fixes the task itself, and every node must find the same."""
    problems: list[Problem] = field(default_factory=list)
    """What the site found in its own rows. None of it quotes a cell."""
