"""Keeping count of the rows and files that were not used, and why."""

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.problems import Problem


class LeftOut:
    def __init__(self) -> None:
        self._tally: dict[str, tuple[int, str]] = {}

    def add(self, what: str, first_place: object, count: int = 1) -> None:
        """Record things that were left out, as in add("rows without a label", "a.csv, line 3")."""
        self.note(f"Left out {what}", first_place, count)

    def note(self, text: str, first_place: object, count: int = 1) -> None:
        before, place = self._tally.get(text, (0, str(first_place)))
        self._tally[text] = before + count, place

    def warn(self, console: Console) -> None:
        for text, (count, place) in self._tally.items():
            console.warn(Problem("counted", facts={"text": text}, count=count, place=place))
