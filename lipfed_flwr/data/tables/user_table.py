"""`dataset = table`: one file, with or without a site column, or a folder with one file per site."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.config.split import asks_for_dealing, refuse_dealing
from lipfed_flwr.config.values import is_frame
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
from lipfed_flwr.data.tables.frames import frame_named
from lipfed_flwr.data.tables.reading.sheet import Sheet, read_sheet, sheet_from_frame
from lipfed_flwr.data.tables.rules import TableRules
from lipfed_flwr.data.tables.site import Roles, Site

Readers = dict[str, Callable[[], Site]]


def open_table(settings: Settings, console: Console) -> FederatedTable:
    return open_site_table(settings, None, console)


def open_site_table(settings: Settings, site: str | None, console: Console) -> FederatedTable:
    rules, left_out = table_rules(settings), LeftOut()
    console.say(f"Data: {settings.data}")
    if site is None and is_to_be_dealt(settings):
        whole = table_without_sites(rules, left_out)
        whole.keep(whole.label_names(whole.rows) != "", "rows without a label", left_out)
        readers: Readers = {own.name: partial(replace, own) for own in whole.dealt_out(settings)}
        return FederatedTable(replace(rules, is_dealt=True), readers, left_out, console)
    if settings.noise_std or settings.noise_fresh:
        raise InputError(
            "Noise on a table is for made-up sites: one file, with num-clients and without "
            "client-column. Leave out noise-std and noise-fresh."
        )
    return FederatedTable(rules, site_readers(rules, site, left_out), left_out, console)


def is_to_be_dealt(settings: Settings) -> bool:
    has_sites = settings.client_column or Path(str(settings.data)).is_dir()
    return asks_for_dealing(settings) and not has_sites


def table_without_sites(rules: TableRules, left_out: LeftOut) -> Site:
    path = Path(str(rules.settings.data))
    return _whole_file("all clients", path, rules.settings, rules.roles, left_out)


def site_readers(rules: TableRules, site: str | None, left_out: LeftOut) -> Readers:
    """Find all the sites, or a node's one. If its file shows several sites, take the node's rows."""
    path, settings = Path(str(rules.settings.data)), rules.settings
    if path.is_dir() or settings.client_column:
        refuse_dealing(settings)
    if site is None:
        find = _sites_from_files if path.is_dir() else _sites_from_column
        return find(path, settings, rules.roles, left_out)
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
    return {site: read}


def table_rules(settings: Settings) -> TableRules:
    label, attributes = str(settings.label), parse_group_by(settings.group_by)
    for name in (attribute.name for attribute in attributes):
        if key_of(name) in (key_of(label), key_of(settings.client_column or "")):
            raise InputError(
                f"Leave '{name}' out of group-by: every subgroup has a label and a site."
            )
    if key_of(label) == key_of(settings.client_column or ""):
        raise InputError(f"'{label}' cannot be both the label and the client-column.")
    for setting, column in [*settings.split_columns.items(), ("path-column", settings.path_column)]:
        if key_of(column or "") == key_of(label):
            raise InputError(f"'{label}' cannot be both the label and the {setting}.")
    not_features = [label, settings.client_column or "", *split_list(settings.drop_columns)]
    not_features += settings.split_columns.values()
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
    wanted += [*settings.split_columns.values(), settings.path_column]
    if is_frame(settings.data):
        sheet = sheet_from_frame(
            frame_named(str(settings.data)), "The DataFrame", settings, left_out
        )
    else:
        sheet = read_sheet(path, settings, [name for name in wanted if name], left_out)
    spellings = int(sheet.column(roles.label, "label").codes.max()) + 1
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
            "The data is one table, so set client-column to the column that names each row's site. "
            "Or set data to a folder with one file per site. If there are no sites, set num-clients."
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
