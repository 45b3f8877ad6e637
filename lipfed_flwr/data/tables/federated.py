"""Tables as federated data: each site keeps a fifth of its own rows for testing."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from lipfed_flwr.console import Console
from lipfed_flwr.data.examples import Examples, FederatedData, Indices, Split
from lipfed_flwr.data.grouping import group_indices, group_names
from lipfed_flwr.data.left_out import LeftOut
from lipfed_flwr.data.names import key_of, positions, warn_about_labels
from lipfed_flwr.data.partition import check_sites, min_site_size
from lipfed_flwr.data.tables.agreement import agree_on_schema
from lipfed_flwr.data.tables.encoding import TableExamples, encode, note_unknown_values
from lipfed_flwr.data.tables.profile import profile_site
from lipfed_flwr.data.tables.site import Roles, Site
from lipfed_flwr.data.tables.values import as_cell_names
from lipfed_flwr.errors import InputError, listing, suggestion
from lipfed_flwr.schema import MAX_FEATURES, CategoryColumn, Schema, read_schema
from lipfed_flwr.settings import Settings, split_list
from lipfed_flwr.task import Task


class FederatedTable(FederatedData):
    """`readers` read one site each, when it is needed, so a worker reads only what it serves."""

    def __init__(
        self,
        settings: Settings,
        roles: Roles,
        readers: dict[str, Callable[[], Site]],
        left_out: LeftOut,
        console: Console,
    ) -> None:
        check_sites(len(readers))
        self._settings, self._roles, self._readers = settings, roles, readers
        self._left_out, self._console = left_out, console
        self._sites: dict[str, Site] = {}

    def _site(self, name: str) -> Site:
        if name not in self._sites:
            self._sites[name] = site = self._readers[name]()
            site.keep(site.label_names(site.rows) != "", "rows without a label", self._left_out)
        return self._sites[name]

    def task(self) -> Task:
        schema = self._stored_schema()
        sites = [site for name in self._readers if self._is_large_enough(site := self._site(name))]
        if not sites:
            raise InputError(
                f"No site has the {min_site_size(self._settings)} labelled rows that it needs. "
                "Check label and client-column."
            )
        self._check_named_columns(sites)
        training = [(site, site.split(self._settings)[0]) for site in sites]
        if schema is None:
            profiles = [profile_site(site, rows) for site, rows in training]
            schema = agree_on_schema(profiles, self._roles, self._console.warn)
        if not 0 < schema.width <= MAX_FEATURES:
            raise InputError(
                f"The columns make {schema.width:,} features, and there must be from 1 to "
                f"{MAX_FEATURES:,}. Check drop-columns and categorical."
            )
        task = Task(
            clients=[site.name for site in sites],
            labels=schema.labels,
            groups=group_names(schema.labels, schema.groups),
            input_shape=(schema.width,),
            table=schema,
        )
        for site in sites:  # finds a bad cell now, and not in the middle of the run
            for rows in site.split(self._settings):
                self._examples(site, rows, schema)
            if self._settings.schema_file:
                self._note_what_the_schema_lacks(site, schema)
        labels = {site.name: site.label_names(rows) for site, rows in training}
        warn_about_labels(labels, self._console.warn)
        self._left_out.warn(self._console)
        return task

    def _is_large_enough(self, site: Site) -> bool:
        least = min_site_size(self._settings)
        if len(site.rows) < least:
            self._left_out.add(f"sites with fewer than {least} usable rows", site.name)
        return len(site.rows) >= least

    def _check_named_columns(self, sites: list[Site]) -> None:
        """These settings may name a column that only some sites have, but not a misspelt one."""
        names = {key: column.name for site in sites for key, column in site.sheet.columns.items()}
        settings = self._settings
        scopes = [entry.rpartition("=")[0] for entry in split_list(settings.missing_values)]
        for setting, listed in (
            ("drop-columns", split_list(settings.drop_columns)),
            ("categorical", split_list(settings.categorical)),
            ("missing-values", scopes),
        ):
            for name in (name for name in listed if name and key_of(name) not in names):
                raise InputError(
                    f"{setting} names '{name}', but {settings.data} has no such column. "
                    f"{suggestion(name, names.values())}"
                )

    def _stored_schema(self) -> Schema | None:
        if self._settings.schema_file is None:
            return None
        path = Path(self._settings.schema_file)
        schema, roles = read_schema(path), self._roles
        listed = {key_of(name): values for name, values in schema.groups.items()}
        for attribute in roles.attributes:
            if not listed.get(key_of(attribute.name)):
                raise InputError(f"List the values of '{attribute.name}' under [groups] in {path}.")
        groups = {attribute.name: listed[key_of(attribute.name)] for attribute in roles.attributes}
        columns = {
            n: rule for n, rule in schema.columns.items() if key_of(n) not in roles.not_features
        }
        for rule in columns.values():
            if isinstance(rule, CategoryColumn):
                rule.values = as_cell_names(rule.values)
        groups = {name: as_cell_names(values) for name, values in groups.items()}
        labels = as_cell_names(schema.labels)
        return schema.model_copy(update={"labels": labels, "groups": groups, "columns": columns})

    def _note_what_the_schema_lacks(self, site: Site, schema: Schema) -> None:
        note_unknown_values(site.sheet, site.rows, schema, self._left_out)
        known = self._roles.not_features | set(map(key_of, schema.columns))
        if unlisted := [c.name for key, c in site.sheet.columns.items() if key not in known]:
            self._console.warn(f"Columns that the schema lacks are not used: {listing(unlisted)}.")

    def examples(self, task: Task, client: int, split: Split) -> Examples:
        assert task.table is not None
        site = self._site(task.clients[client])
        train, held = site.split(self._settings)
        return self._examples(site, train if split == "train" else held, task.table)

    def _examples(self, site: Site, rows: Indices, schema: Schema) -> TableExamples:
        labels = positions(site.label_names(rows), schema.labels)
        attributes = [
            (
                positions(site.attribute_names(a, rows), schema.groups[a.name]),
                len(schema.groups[a.name]),
            )
            for a in self._roles.attributes
        ]
        known = np.all([labels >= 0, *(indices >= 0 for indices, _ in attributes)], axis=0)
        where = "the schema lacks" if self._settings.schema_file else "no training row has"
        if not known.any():
            raise InputError(
                f"Site {site.name} is left without rows to train or to score on: they have a label "
                f"or group that {where} ({site.sheet.place(rows[0])}). Check its labels, or remove it."
            )
        if not known.all():
            reason = f"rows with a label or group that {where}"
            self._left_out.add(reason, site.sheet.place(rows[~known][0]), int((~known).sum()))
        groups = group_indices(labels, attributes)
        return TableExamples(labels[known], groups[known], encode(site.sheet, rows[known], schema))
