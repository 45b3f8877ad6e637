"""What a result says first. `terminal.py` prints it, and `page.py` makes HTML of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lipfed_flwr.reporting.sites.next_step import NextStep
from lipfed_flwr.reporting.tables import Table


@dataclass(frozen=True)
class Overview:
    title: str
    verdict: Sequence[str]
    warnings: Sequence[str]
    subtitle: str = ""
    step: NextStep | None = None
    tables: dict[str, Table] = field(default_factory=dict)
    """By heading. One without rows is not shown."""
    limits: Sequence[str] = ()
    """What the figures leave out."""
