"""All the checks on rows that a finished model is about to meet."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import CategoryColumn, NumberColumn
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.checks.columns import Compared, of_cells, of_rule, problems_of
from lipfed_flwr.data.checks.missing_codes import find_missing_codes
from lipfed_flwr.data.checks.overlap import MIN_ROWS, Summary, difference
from lipfed_flwr.data.names import key_of, positions
from lipfed_flwr.data.tables.encoding import cells_of
from lipfed_flwr.data.tables.reading.sheet import Sheet

_WHERE = "in the model's training data"


def check_new_rows(sheet: Sheet, sites: Mapping[str, Indices], task: Task) -> Iterator[Problem]:
    """Compare each site's rows with the schema. Sites of a few rows are taken together, as "".

    Cells that the model cannot use are counted among the sheet's `problems`.
    """
    assert task.table is not None
    sheet.respell(task.table.spellings)
    rows, parts = np.concatenate([*sites.values()]), _parts(sites)
    known = {name: of_rule(rule) for name, rule in task.table.columns.items() if rule.width}
    differing: dict[str, dict[str, Compared]] = {site: {} for site in parts}
    for name, usual in known.items():
        cells = cells_of(sheet, rows, name, rule := task.table.columns[name])
        _count_unusable(sheet, rows, name, rule, cells)
        if rule.type == "number" and (codes := [*find_missing_codes(name, cells, rule)]):
            yield from (replace(problem, quotes_few=True) for problem in codes)
            continue
        expected = {key_of(site) for column in (name, "") for site in task.unlike.get(column, ())}
        for site, places in parts.items():
            own: Summary = of_cells(rule, cells[places])
            if expected.isdisjoint({"", key_of(site)}) and (kind := difference(own, usual)):
                differing[site][name] = kind, own, usual, _WHERE
    for site, columns in differing.items():
        for problem in problems_of(site or None, columns, known):
            yield replace(problem, quotes_few="own" in problem.facts)


def without_stops(problem: Problem) -> Problem:
    """A private run's rows decide nothing, not even whether it goes on."""
    return replace(problem, code="unlike-schema") if "own" in problem.facts else problem


def _parts(sites: Mapping[str, Indices]) -> dict[str, Indices]:
    """Return the places of each part's rows, among those of all sites in turn."""
    ends = np.cumsum([len(rows) for rows in sites.values()])
    places = dict(zip(sites, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    parts = {
        site: at for site, at in places.items() if site and (len(at) >= MIN_ROWS or len(sites) == 1)
    }
    rest = [at for site, at in places.items() if site not in parts]
    return parts | ({"": np.concatenate(rest)} if rest else {})


def _count_unusable(
    sheet: Sheet, rows: Indices, name: str, rule: NumberColumn | CategoryColumn, cells: np.ndarray
) -> None:
    if isinstance(rule, CategoryColumn):
        is_new = positions(cells, rule.values) < 0
        marks = {"missing-cell": is_new & (cells == ""), "unknown-category": is_new & (cells != "")}
    else:
        marks = {"missing-cell": np.isnan(cells) & (not rule.missing)}
    for code, is_hit in marks.items():
        if len(hit := rows[is_hit]):
            sheet.problems.add(code, sheet.place(hit.min()), len(hit), name)
