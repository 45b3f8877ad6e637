"""Keeping count of the rows and files that were not used, and why."""

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.wording import KINDS


class LeftOut(Problems):
    def add(self, code, place, count=1, column=None, **facts):  # type: ignore[no-untyped-def]
        if code in KINDS:
            super().add(code, place, count, column, **facts)
        else:
            self.note(f"Left out {code}", place, count)

    def note(self, text: str, first_place: object, count: int = 1) -> None:
        super().add("counted", first_place, count, text=text)

    def warn(self, console: Console) -> None:
        self.tell(console.warn)
