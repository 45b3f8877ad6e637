"""The one way in for tables: from a file, a folder or a DataFrame to each site's rows."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from lipfed_flwr.config.sections import MAX_CLIENTS, DataSettings, TableSettings
from lipfed_flwr.config.split import asks_for_dealing, refuse_dealing
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.core.files import TABLE_FILE, visible_entries
from lipfed_flwr.core.formats import files_below, is_parquet_folder, is_table, refuse_unread
from lipfed_flwr.core.problems import Problem, Problems, confirmed
from lipfed_flwr.core.schema import MAX_CLASSES
from lipfed_flwr.data.agreement import not_classes
from lipfed_flwr.data.grouping import Roles
from lipfed_flwr.data.names import key_of, natural_order, positions, tally, tidy, vocabulary
from lipfed_flwr.data.partition import check_sites
from lipfed_flwr.data.tables.frames import table_named
from lipfed_flwr.data.tables.reading.sheet import Sheet, read_sheet, sheet_from_frame
from lipfed_flwr.data.tables.site import Site

Source = Path | pd.DataFrame
Given = str | os.PathLike[str] | pd.DataFrame


class Found(NamedTuple):
    """A site. One that has a file to itself is read only when it is needed."""

    name: str
    read: Callable[[], Site]


def as_source(given: Given) -> Source:
    if isinstance(given, pd.DataFrame):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"Cannot read a {type(given).__name__}. Give a DataFrame or a path.")
    if not (path := Path(given).expanduser()).exists():
        raise InputError(f"{path.absolute()} does not exist. Check the path.")
    return path


def is_folder(source: Source) -> bool:
    """Whether it holds a table for each site, or images. A Parquet folder is one table."""
    return isinstance(source, Path) and source.is_dir() and not is_parquet_folder(source)


def site_name(source: Source) -> str:
    """Return the site that a table stands for, if no column names one."""
    if isinstance(source, pd.DataFrame):
        return "new data"
    return tidy(match[1] if (match := TABLE_FILE.fullmatch(source.name)) else source.stem)


def read_table(
    table: Source, settings: TableSettings, wanted: Sequence[str | None], problems: Problems
) -> Sheet:
    """`wanted` are the columns that it should have, which mark its header."""
    if isinstance(table, pd.DataFrame):
        return sheet_from_frame(table, "The DataFrame", settings, problems)
    return read_sheet(table, settings, [name for name in wanted if name], problems)


def find_sites(
    source: Source,
    settings: TableSettings,
    problems: Problems,
    also_wanted: Sequence[str | None] = (),
    may_lack_column: bool = False,
    console: Console | None = None,
) -> list[Found]:
    """Return the sites that `client-column` names, or else a site for each table.

    With `may_lack_column`, a table without that column is one new site's own.
    """
    roles = Roles.of(settings)
    wanted = [roles.label, None if may_lack_column else settings.client_column]
    wanted += [*(a.name for a in roles.attributes), *settings.split_columns.values()]
    wanted += [settings.path_column, settings.text_column, *also_wanted]

    def whole(name: str, table: Source) -> Site:
        sheet = read_table(table, settings, wanted, problems)
        spellings = int(sheet.column(roles.label, "label").codes.max()) + 1
        if roles.threshold is None and spellings > 5 * MAX_CLASSES:  # before any work on each
            raise not_classes(roles.label, spellings, len(sheet.lines))
        return Site(name, sheet, roles, np.arange(len(sheet.lines)))

    found: list[Found] = []
    console, tables = console or Console.for_user(quiet=True), [(site_name(source), source)]
    if isinstance(source, Path) and is_folder(source):
        tables = _tables_in(source, problems)
        console.warn(*confirmed(_sites_in_subfolders(source, tables), settings.accepted))
    if not (column := settings.client_column):
        check_sites(len(tables))
        return [Found(name, partial(whole, name, table)) for name, table in tables]
    for name, table in console.progress(tables, "Reading files"):
        if (everyone := whole(name, table)).sheet.has(column) or not may_lack_column:
            found += map(as_found, _by_column(everyone, column))
        else:
            found.append(as_found(everyone))
    check_sites(len({key_of(site.name) for site in found}))
    return found


def as_found(site: Site) -> Found:
    return Found(site.name, partial(replace, site))


def one_site(found: Sequence[Found], name: str) -> Site | None:
    """Return the only site under this name, or the site of this name among several."""
    own = [site for site in found if len(found) == 1 or key_of(site.name) == key_of(name)]
    return replace(own[0].read(), name=name) if own else None


def site_at_node(
    path: Path,
    name: str,
    settings: TableSettings,
    problems: Problems,
    also_wanted: Sequence[str | None] = (),
) -> Site:
    if is_folder(path):
        raise RefusalError(f"its data, {path}, is a folder. For a table, give the node one file.")
    if site := one_site(find_sites(path, settings, problems, also_wanted), name):
        return site
    raise RefusalError(
        f"its file holds several sites, and none is '{name}'. Set site in its --node-config to a "
        f"value of '{settings.client_column}'."
    )


def is_to_be_dealt(settings: DataSettings) -> bool:
    has_sites = settings.client_column or is_folder(Path(str(settings.data)))
    return asks_for_dealing(settings) and not has_sites


def training_sites(
    settings: DataSettings, node: str | None, problems: Problems, console: Console
) -> list[Found]:
    """Find all the sites, or a node's one. A table that is to be dealt out is one site so far."""
    data = str(settings.data)
    source = table_named(data).to_pandas() if is_frame(data) else Path(data)
    if is_folder(source) or settings.client_column:
        refuse_dealing(settings)
    if node:
        return [as_found(site_at_node(Path(data), node, settings, problems))]
    if is_folder(source) and settings.client_column:
        raise InputError(
            f"{data} is a folder, where each file is one site. Leave out client-column, and list "
            f"'{settings.client_column}' in drop-columns."
        )
    if not (is_folder(source) or settings.client_column or asks_for_dealing(settings)):
        raise InputError(
            "The data is one table, so set client-column to the column that names each row's site. "
            "Or set data to a folder with one file per site. If there are no sites, set num-clients."
        )
    return find_sites(source, settings, problems, console=console)


def _tables_in(source: Path, problems: Problems) -> list[tuple[str, Source]]:
    files: dict[str, Path] = {}
    others = []
    for path in visible_entries(source):
        if not is_table(path):
            problems.add("not-a-table", path)
            others.append(path)
        elif (other := files.setdefault(key_of(site_name(path)), path)) != path:
            raise InputError(
                f"{other} and {path} would both be the site '{site_name(path)}'. Move or rename one."
            )
    refuse_unread(others if files else files_below(source), files.values())
    if not files:
        raise InputError(
            f"{source} holds no CSV, TSV, Excel, Stata or Parquet file. Put one there per site."
        )
    return [(site_name(files[key]), files[key]) for key in sorted(files, key=natural_order)]


def _sites_in_subfolders(source: Path, tables: list[tuple[str, Source]]) -> Iterator[Problem]:
    """A subfolder with tables may be a site, unless they are copies of the sites' or a run's."""
    known = {key_of(name) for name, _ in tables}
    entries = visible_entries(source)
    for folder in (e for e in entries if is_folder(e) and not (e / "report.html").exists()):
        inside = {key_of(site_name(path)) for path in visible_entries(folder) if is_table(path)}
        if inside and known.isdisjoint({key_of(folder.name), *inside}):
            yield Problem("site-in-subfolder", tidy(folder.name))


def _by_column(whole: Site, column: str) -> list[Site]:
    cells = whole.sheet.column(column, "client-column")
    spellings, rows = int(cells.codes.max()) + 1, len(whole.rows)
    if spellings > min(5 * MAX_CLIENTS, max(100, rows / 2)):  # before any work on each
        raise InputError(
            f"'{column}' has {spellings:,} different values in {rows:,} rows, so they are not sites. "
            f"The limit is {MAX_CLIENTS:,} sites, with two rows each on average. Check client-column."
        )
    names = cells.names(whole.rows)
    whole.keep_those_with("site", names != "")
    if not len(names := names[names != ""]):
        raise InputError(f"{whole.sheet.source} has no row with a site. Check client-column.")
    counts = tally(names)
    check_sites(len(set(map(key_of, counts))))  # before they are put in order
    sites = vocabulary([counts])
    members = pd.Series(whole.rows).groupby(positions(names, sites)).indices
    return [replace(whole, name=name, rows=whole.rows[members[k]]) for k, name in enumerate(sites)]
