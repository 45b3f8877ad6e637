"""What a check has found, as values. It becomes a sentence only when someone reads it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from lipfed_flwr.core.wording import KINDS

NOTICE = "notice"
"""The code of a warning that no program needs to tell from another."""


@dataclass(frozen=True)
class Problem:
    """`code` names its kind in `wording.KINDS`, and `facts` fill in that kind's sentence."""

    code: str
    site: str | None = None
    column: str | None = None
    facts: dict[str, str | int] = field(default_factory=dict)
    count: int | None = None
    """How many rows, cells or files have it."""
    place: str | None = None
    """Where the first of them is. That can be a cell, or the name of a patient's file."""

    def __post_init__(self) -> None:
        if self.code not in KINDS:
            raise ValueError(f"'{self.code[:40]}' is no kind of problem")

    def without_cells(self) -> "Problem":
        """Return what may leave a site."""
        return replace(self, place=None, facts={} if KINDS[self.code].quotes_cells else self.facts)

    @property
    def sentence(self) -> str:
        """The problem in words, without its site."""
        try:
            text = KINDS[self.code].text.format(column=self.column, **self.facts)
        except KeyError:
            return f"A warning ({self.code}) that may quote a cell is only in its node's log."
        if self.count is None:
            return text
        where = f" ({'first: ' if self.count > 1 else ''}{self.place})" if self.place else ""
        return f"{text}: {self.count:,}{where}."

    def __str__(self) -> str:
        return self.sentence if self.site is None else f"Site {self.site}: {self.sentence}"


Warn = Callable[[Problem], None]


class Problems:
    """Adds up what is found row by row, or file by file, so that each kind is told once."""

    def __init__(self) -> None:
        self._found: dict[tuple[object, ...], Problem] = {}

    def add(
        self,
        code: str,
        place: object,
        count: int = 1,
        column: str | None = None,
        **facts: str | int,
    ) -> None:
        key = code, column, *facts.values()
        first = self._found.get(key) or Problem(code, None, column, facts, 0, str(place))
        self._found[key] = replace(first, count=(first.count or 0) + int(count))

    def tell(self, warn: Warn) -> None:
        for problem in self._found.values():
            warn(problem)


def notice(text: str) -> Problem:
    return Problem(NOTICE, facts={"text": text})


def sentences_by_site(problems: list[Problem]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for problem in problems:
        if problem.site is not None:
            found.setdefault(problem.site, []).append(problem.sentence)
    return found
