"""What a report consists of. `page.py`, `terminal.py` and `markup.py` render it, and escape all text."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self


@dataclass(frozen=True)
class Cell:
    """A table's text, with what some media add to it."""

    text: str
    note: str = ""
    """Small print, which only the page has room for."""
    short: str = ""
    """What LaTeX has in place of the text."""
    is_finding: bool = False
    is_best: bool = False
    shade: float | None = None
    bar: Sequence[float] = ()
    """The places of a value, of its interval's ends and of a line to compare with, from 0 to 1."""

    def __str__(self) -> str:
        return f"{self.text}*" if self.is_finding else self.text


Text = str | Cell


@dataclass(frozen=True)
class Table:
    """The first `name_columns` hold names, and the rest hold figures. Without rows it is not shown."""

    caption: str
    header: Sequence[Text]
    rows: Sequence[Sequence[Text]]
    name_columns: int = 1
    most_in_terminal: int | None = None
    kind: Literal["", "heat", "forest"] = ""

    @classmethod
    def of(cls, caption: str, columns: Mapping[Any, Sequence[Text]], **options: Any) -> Self:
        """Make one from its columns, by their titles."""
        return cls(caption, list(columns), list(zip(*columns.values(), strict=True)), **options)

    def __bool__(self) -> bool:
        return bool(self.rows)


class Dot(NamedTuple):
    x: float
    y: float
    low: float = math.nan
    high: float = math.nan
    kind: str = ""


@dataclass(frozen=True)
class Plot:
    """All places are from 0 to 1. A line is its x and its y, and an axis has its texts by place."""

    name: Text
    x: Mapping[float, str]
    y: Mapping[float, str]
    line: Any = ()
    dashed: Any = ()
    dots: Sequence[Dot] = ()


@dataclass(frozen=True)
class Plots:
    caption: str
    x_title: str
    y_title: str
    plots: Sequence[Plot]
    is_large: bool = False

    def __bool__(self) -> bool:
        return bool(self.plots)


class Image(NamedTuple):
    caption: str
    png: bytes


class NextStep(NamedTuple):
    text: str
    command: str


Block = str | Table | Plots | Image | None
Sections = dict[str, Sequence[Block]]
"""Paragraphs, tables and pictures, by their heading. One that has nothing is not shown."""


@dataclass
class Document:
    title: str
    answer: list[str]
    warnings: Sequence[str]
    subtitle: str = ""
    picture: Block = None
    step: NextStep | None = None
    sections: Sections = field(default_factory=dict)
    details: Callable[[], Sections] = dict
    """Makes what the page folds away. The terminal has none of it."""
