"""The words for each kind of `Problem`."""

from typing import NamedTuple


class Kind(NamedTuple):
    text: str
    quotes_cells: bool = False
    """Whether its facts can hold a cell, so that they stay at a deployed site."""


KINDS = {
    "notice": Kind("{text}", quotes_cells=True),
    "start-from-may-flatter": Kind(
        "The model of start-from may have trained on rows that this run scores, which would flatter "
        "the figures. Trust them only if no earlier run trained on this run's {side} rows, or on the "
        "same people."
    ),
    "counted": Kind("{text}"),
}
