"""`dataset = table`: one file, with or without a site column, or a folder with one file per site."""

from pathlib import Path

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.split import asks_for_dealing, refuse_dealing
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.data.names import key_of
from lipfed_flwr.data.tables.federated import FederatedTable
from lipfed_flwr.data.tables.finding import Found, as_found, find_sites, is_folder, site_at_node
from lipfed_flwr.data.tables.frames import frame_named
from lipfed_flwr.data.tables.rules import TableRules
from lipfed_flwr.data.tables.site import Roles


def open_table(settings: DataSettings, console: Console, node: str | None = None) -> FederatedTable:
    is_dealt, problems = not node and is_to_be_dealt(settings), Problems()
    rules = table_rules(settings, is_dealt)
    console.say(f"Data: {settings.data}")
    if (settings.noise_std or settings.noise_fresh) and not is_dealt:
        raise InputError(
            "Noise on a table is for made-up sites: one file, with num-clients and without "
            "client-column. Leave out noise-std and noise-fresh."
        )
    sites = training_sites(settings, node, problems, console)
    if is_dealt:
        (whole := sites[0].read()).keep_labelled()
        sites = [as_found(site) for site in whole.dealt_out(settings)]
    return FederatedTable(rules, dict(sites), problems, console)


def is_to_be_dealt(settings: DataSettings) -> bool:
    has_sites = settings.client_column or is_folder(Path(str(settings.data)))
    return asks_for_dealing(settings) and not has_sites


def training_sites(
    settings: DataSettings, node: str | None, problems: Problems, console: Console | None = None
) -> list[Found]:
    """Find all the sites, or a node's one. A table that is to be dealt out is one site so far."""
    data = str(settings.data)
    source = frame_named(data) if is_frame(data) else Path(data)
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


def table_rules(settings: DataSettings, is_dealt: bool = False) -> TableRules:
    roles, site = Roles.of(settings), settings.client_column
    for name in (attribute.name for attribute in roles.attributes):
        if key_of(name) in (key_of(roles.label), key_of(site or "")):
            raise InputError(
                f"Leave '{name}' out of group-by: every subgroup has a label and a site."
            )
    others = {"client-column": site, "path-column": settings.path_column} | settings.split_columns
    if text := settings.text_column:
        others["text-column"] = text
        if key_of(text) in {
            key_of(name or "") for name in (site, *(a.name for a in roles.attributes))
        }:
            raise InputError(f"'{text}' is the text-column, so it cannot name sites or groups.")
    for setting, column in others.items():
        if key_of(column or "") == key_of(roles.label):
            raise InputError(f"'{roles.label}' cannot be both the label and the {setting}.")
    return TableRules(settings, roles, is_dealt=is_dealt)
