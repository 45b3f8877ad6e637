"""An audit's results, and its folder. It keeps what is shown, and not the counts per score bin."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.text import csv_text, is_missing, undefused
from lipfed_flwr.metrics.analysis import CATEGORY_COLUMNS, Analysis
from lipfed_flwr.storage import run_folder as folder

_TABLES = {"sites": folder.SITES, "subgroups": folder.SUBGROUPS, "categories": folder.CATEGORIES}
_NAMES = ("client", "group", "column", "category", "label")
_SITE_COLUMNS = ["client", "metric", "value", "low", "high"]


def tables_of(analysis: Analysis, held_out: Analysis | None = None) -> dict[str, pd.DataFrame]:
    """Return the tables that an audit and a run both have. Held-out sites are marked in `sites`."""
    sites = pd.DataFrame(
        analysis.site_rows() if analysis.evidence.answered.any() else [], columns=_SITE_COLUMNS
    )
    if held_out:
        trained = [] if held_out is analysis or sites.empty else [sites.assign(held_out=False)]
        apart = pd.DataFrame(held_out.site_rows()).assign(held_out=True)
        sites = pd.concat([*trained, apart], ignore_index=True)
    subgroups = pd.DataFrame(analysis.subgroup_columns())
    return {
        "sites": sites,
        "subgroups": subgroups,
        "categories": pd.DataFrame(analysis.category_rows(), columns=CATEGORY_COLUMNS),
    }


def write_table(path: Path, table: pd.DataFrame) -> None:
    columns = {str(name): cells.tolist() for name, cells in table.items()}
    for name in columns.keys() & {"count", "correct"}:
        columns[name] = [None if is_missing(n) else int(n) for n in columns[name]]
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    write_atomically(path, csv_text(rows, list(table.columns)))


def write_tables(path: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    for name, file in _TABLES.items():
        write_table(path / file, tables[name])


def read_table(path: Path, names: Iterable[str]) -> pd.DataFrame:
    """The columns in `names` hold text."""
    with folder.reading(path):
        converters = dict.fromkeys(names, undefused)
        return pd.read_csv(path, converters=converters, keep_default_na=False, na_values=[""])


@dataclass(frozen=True, repr=False, eq=False)
class StoredAudit:
    summary: dict[str, Any]
    sites: pd.DataFrame
    subgroups: pd.DataFrame
    categories: pd.DataFrame
    _page: str
    path: Path | None

    def _saved(self, path: Path) -> Self:
        """The summary comes last, so that a folder with one is whole."""
        with folder.locked(path):
            folder.check_free(path)
            write_tables(path, vars(self))
            write_atomically(path / folder.REPORT, self._page)
            folder.write_summary(path, self.summary)
        return replace(self, path=path)

    @classmethod
    def _read(cls, path: Path) -> Self:
        tables = {name: read_table(path / file, _NAMES) for name, file in _TABLES.items()}
        values = folder.read_summary(path)
        with folder.reading(path / folder.REPORT) as page:
            return cls(values, **tables, _page=page.read_text("utf-8"), path=path.absolute())
