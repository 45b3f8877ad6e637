"""`dataset = table`: one file with a site column, or a folder with one file per site."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.core.files import TABLE_FILE, visible_entries
from lipfed_flwr.core.schema import MAX_CLASSES
from lipfed_flwr.data.grouping import parse_group_by
from lipfed_flwr.data.left_out import LeftOut
from lipfed_flwr.data.names import key_of, natural_order, positions, tally, tidy, vocabulary
from lipfed_flwr.data.partition import check_sites
from lipfed_flwr.data.tables.agreement import not_classes
from lipfed_flwr.data.tables.federated import FederatedTable
from lipfed_flwr.data.tables.reading.sheet import Sheet, read_sheet
from lipfed_flwr.data.tables.rules import TableRules
from lipfed_flwr.data.tables.site import Roles, Site

Readers = dict[str, Callable[[], Site]]


def open_table(settings: Settings, console: Console) -> FederatedTable:
    path, rules, left_out = Path(str(settings.data)), table_rules(settings), LeftOut()
    console.say(f"Data: {path}")
    find = _sites_from_files if path.is_dir() else _sites_from_column
    return FederatedTable(rules, find(path, settings, rules.roles, left_out), left_out, console)


def open_site_table(settings: Settings, site: str, console: Console) -> FederatedTable:
    """Open a node's one file. If client-column shows several sites in it, take the node's rows."""
    path, rules, left_out = Path(str(settings.data)), table_rules(settings), LeftOut()
    console.say(f"Data: {path}")
    if path.is_dir():
        raise RefusalError(f"its data, {path}, is a folder. For a table, give the node one file.")
    read: Callable[[], Site] = partial(_whole_file, site, path, settings, rules.roles, left_out)
    if settings.client_column:
        readers = _sites_from_column(path, settings, rules.roles, left_out)
        own = [
            r for name, r in readers.items() if len(readers) == 1 or key_of(name) == key_of(site)
        ]
        if not own:
            raise RefusalError(
                f"its file holds several sites, and none is '{site}'. Set site in its --node-config "
                f"to a value of '{settings.client_column}'."
            )
        read = partial(replace, own[0](), name=site)
    return FederatedTable(rules, {site: read}, left_out, console)


def table_rules(settings: Settings) -> TableRules:
    label, attributes = str(settings.label), parse_group_by(settings.group_by)
    for name in (attribute.name for attribute in attributes):
        if key_of(name) in (key_of(label), key_of(settings.client_column or "")):
            raise InputError(
                f"Leave '{name}' out of group-by: every subgroup has a label and a site."
            )
    if key_of(label) == key_of(settings.client_column or ""):
        raise InputError(f"'{label}' cannot be both the label and the client-column.")
    not_features = [label, settings.client_column or "", *split_list(settings.drop_columns)]
    roles = Roles(
        label,
        settings.label_threshold,
        attributes,
        {key_of(name) for name in split_list(settings.categorical)},
        {key_of(name) for name in not_features},
    )
    return TableRules(settings, roles)


def _read(path: Path, settings: Settings, roles: Roles, left_out: LeftOut) -> Sheet:
    wanted = [roles.label, settings.client_column, *(a.name for a in roles.attributes)]
    sheet = read_sheet(path, settings, [name for name in wanted if name], left_out)
    spellings = len(sheet.column(roles.label, "label").texts)
    if roles.threshold is None and spellings > 5 * MAX_CLASSES:  # before any work on each of them
        raise not_classes(roles.label, spellings, len(sheet.lines))
    return sheet


def _whole_file(name: str, path: Path, settings: Settings, roles: Roles, left_out: LeftOut) -> Site:
    sheet = _read(path, settings, roles, left_out)
    return Site(name, sheet, roles, np.arange(len(sheet.lines)))


def _sites_from_files(folder: Path, settings: Settings, roles: Roles, left_out: LeftOut) -> Readers:
    if settings.client_column:
        raise InputError(
            f"{folder} is a folder, where each file is one site. Leave out client-column, and list "
            f"'{settings.client_column}' in drop-columns."
        )

    files: dict[str, tuple[str, Path]] = {}
    for path in visible_entries(folder):
        if not (match := TABLE_FILE.fullmatch(path.name)) or path.is_dir():
            left_out.add("files and folders that are not tables", path)
            continue
        name = tidy(match[1])
        if (other := files.setdefault(key_of(name), (name, path))[1]) != path:
            raise InputError(
                f"{other} and {path} would both be the site '{name}'. Move or rename one."
            )
    if not files:
        raise InputError(
            f"{folder} holds no CSV, TSV, Excel or Parquet file. Put one there per site."
        )
    ordered = sorted(files.values(), key=lambda item: natural_order(item[0]))
    return {
        name: partial(_whole_file, name, path, settings, roles, left_out) for name, path in ordered
    }


def _sites_from_column(path: Path, settings: Settings, roles: Roles, left_out: LeftOut) -> Readers:
    if not settings.client_column:
        raise InputError(
            f"{path} is one file, so set client-column to the column that names each row's site. "
            "Or set data to a folder with one file per site."
        )
    whole = _whole_file("", path, settings, roles, left_out)
    column = whole.sheet.column(settings.client_column, "client-column")
    whole.keep(column.names(whole.rows) != "", "rows without a site", left_out)
    names = column.names(whole.rows)
    sites = vocabulary([tally(names)])
    check_sites(len(sites))
    members = pd.Series(whole.rows).groupby(positions(names, sites)).indices
    return {
        name: partial(Site, name, whole.sheet, roles, whole.rows[members[index]])
        for index, name in enumerate(sites)
    }
