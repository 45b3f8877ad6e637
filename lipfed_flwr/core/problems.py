"""What a check has found, as values. It becomes a sentence only when someone reads it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.wording import KINDS

_MOST_LISTED = 8
NOTICE = "notice"
"""The code of a warning that no program needs to tell from another."""


@dataclass(frozen=True)
class Problem:
    """`code` names its kind in `wording.KINDS`, and `facts` fill in that kind's sentence."""

    code: str
    site: str | None = None
    column: str | None = None
    facts: Mapping[str, str | int] = field(default_factory=dict)
    count: int | None = None
    """How many rows, cells or files have it."""
    place: str | None = None
    """Where the first of them is. That can be a cell, or the name of a patient's file."""
    accepted: bool = False
    quotes_few: bool = False
    """Whether its facts hold values that may be fewer people's than `hide-below` allows."""
    rounded_to: int = 0
    """If set, `count` has been rounded down to a multiple of this."""

    def __post_init__(self) -> None:
        if self.code not in KINDS:
            raise ValueError(f"'{self.code[:40]}' is no kind of problem")

    def without_cells(self, hide_below: int = 0) -> "Problem":
        """Return what may leave a site."""
        facts = {} if KINDS[self.code].quotes_cells or self.quotes_few else self.facts
        return replace(self.shareable(hide_below), place=None, facts=facts)

    def shareable(self, hide_below: int) -> "Problem":
        """Return it without a place, a rare value or an exact count, if anything is hidden."""
        if hide_below <= max(self.rounded_to, 1):
            return self
        own = replace(self, place=None, facts={} if self.quotes_few else self.facts)
        if self.count is None:
            return own
        return replace(own, count=self.count - self.count % hide_below, rounded_to=hide_below)

    def is_among(self, accept: Collection[str]) -> bool:
        """Tell whether the entries of `accept` name it: by its code, and perhaps its column or site."""
        names = {self.code, *(f"{self.code}:{name}" for name in (self.column, self.site) if name)}
        return not {name.casefold() for name in names}.isdisjoint(map(str.casefold, accept))

    @property
    def sentence(self) -> str:
        """The problem in words, without its site."""
        try:
            text = KINDS[self.code].text.format(column=self.column, **self.facts)
        except KeyError:
            about = f"{self.code}:{self.column}" if self.column else self.code
            return f"A problem ({about}) that may quote a cell is told only where the data is."
        if self.count is None:
            return text
        if self.rounded_to:
            about = f"at least {self.count:,}" if self.count else f"fewer than {self.rounded_to}"
            return f"{text}: {about}."
        where = f" ({'first: ' if self.count > 1 else ''}{self.place})" if self.place else ""
        return f"{text}: {self.count:,}{where}."

    def __str__(self) -> str:
        return self.sentence if self.site is None else f"Site {self.site}: {self.sentence}"


class Warn(Protocol):
    def __call__(self, *problems: Problem) -> None: ...


class StopError(InputError):
    """The data has problems that would make a figure wrong."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(_why_it_stops(problems))
        self.problems = problems
        self.sendable = _why_it_stops([problem.without_cells() for problem in problems])


def _why_it_stops(problems: list[Problem]) -> str:
    subjects = {p.code + (f":{name}" if (name := p.column or p.site) else ""): 0 for p in problems}
    entries = subjects if len(subjects) <= _MOST_LISTED else {p.code: 0 for p in problems}
    value = ",".join('"' + e.replace('"', '""') + '"' if "," in e else e for e in entries)
    return "\n".join([*summed_up(problems), f"If the data really is so, set accept to {value}"])


def confirmed(problems: Iterable[Problem], accept: Collection[str]) -> list[Problem]:
    """Return the problems, with those marked that the user accepts. Any other that stops is raised."""
    found = [replace(p, accepted=KINDS[p.code].stops and p.is_among(accept)) for p in problems]
    if stopping := [p for p in found if KINDS[p.code].stops and not p.accepted]:
        raise StopError(stopping)
    return found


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
        warn(*self._found.values())


def notice(text: str) -> Problem:
    return Problem(NOTICE, facts={"text": text})


def summed_up(problems: Iterable[Problem]) -> list[str]:
    """Return one message for each kind of problem, however many sites and columns have it."""
    kinds: dict[object, dict[str, Problem]] = {}
    for problem in problems:
        is_alone = problem.code == NOTICE or not (problem.site or problem.column)
        kind = str(problem) if is_alone else (problem.code, problem.facts.get("what"))
        kinds.setdefault(kind, {})[str(problem)] = problem
    messages = []
    for first, *others in (alike.values() for alike in kinds.values()):
        message = f"Accepted: {first}" if first.accepted else str(first)
        if others:
            but = ", with other counts" if any(p.count != first.count for p in others) else ""
            message += f" The same goes for {_subjects(first, others)}{but}."
        messages.append(message)
    return messages


def _subjects(first: Problem, others: list[Problem]) -> str:
    sites_by_column: dict[str | None, dict[str, None]] = {}
    for problem in others:
        sites = sites_by_column.setdefault(problem.column, {})
        sites |= {problem.site: None} if problem.site else {}
    parts, is_same = [], sites_by_column.keys() == {first.column}
    for column, sites in sites_by_column.items():
        named = [f"'{column}'"] if column and not (is_same and sites) else []
        where = [f"{'sites' if len(sites) > 1 else 'site'} {listing(sites, 5)}"] if sites else []
        parts.append(" at ".join(named + where))
    return listing(parts, _MOST_LISTED)


def sentences_by_site(problems: list[Problem]) -> dict[str, list[str]]:
    found: dict[str, list[Problem]] = {}
    for problem in problems:
        if problem.site is not None:
            found.setdefault(problem.site, []).append(replace(problem, site=None))
    return {site: summed_up(own) for site, own in found.items()}


def summary_of(problems: list[Problem], hide_below: int = 0) -> dict[str, Any]:
    """Return a summary's entries on problems: in words, and as values for programs."""
    problems = [problem.shareable(hide_below) for problem in problems]
    kinds = {(p.code, p.site, p.column): p.accepted for p in problems if p.code != NOTICE}
    return {
        "warnings": summed_up(problems),
        "site_warnings": sentences_by_site(problems),
        "problems": [
            {"code": code, "site": site, "column": column, "accepted": accepted}
            for (code, site, column), accepted in kinds.items()
        ],
    }
