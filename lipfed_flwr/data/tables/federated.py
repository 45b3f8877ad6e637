"""Tables as federated data: each site keeps some of its own rows for testing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config.fields import level_of
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError, listing
from lipfed_flwr.core.problems import Problem, Problems
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.core.schema import Schema
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.data.grouping import group_indices
from lipfed_flwr.data.names import key_of, positions, tally
from lipfed_flwr.data.partition import check_sites
from lipfed_flwr.data.splitting import min_site_size, note_people_on_both_sides, number_people
from lipfed_flwr.data.survey import Survey
from lipfed_flwr.data.tables.encoding import Encoded, compare_with_training, encode
from lipfed_flwr.data.tables.profile import name_every_group, profile_site
from lipfed_flwr.data.tables.repeats import check_repeats
from lipfed_flwr.data.tables.rules import TableRules
from lipfed_flwr.data.tables.site import Site
from lipfed_flwr.data.tables.split_columns import read_ids
from lipfed_flwr.data.views import Noisy


@dataclass
class TableExamples(Examples):
    encoded: Encoded

    def features(self, rows: Indices, epoch: int | None) -> NDArray[np.float32]:
        return self.encoded.features(rows)

    @property
    def nbytes(self) -> int:
        return self.encoded.numbers.nbytes + self.encoded.ones.nbytes


class FederatedTable(FederatedData):
    """`readers` read one site each, when it is needed, so a worker reads only what it serves."""

    def __init__(
        self,
        rules: TableRules,
        readers: dict[str, Callable[[], Site]],
        problems: Problems,
        console: Console,
    ) -> None:
        check_sites(len(readers))
        self._rules, self._settings, self._readers = rules, rules.settings, readers
        self._problems, self._console = problems, console
        self._sites: dict[str, Site] = {}
        self._splits: dict[str, tuple[Indices, Indices]] = {}
        self._schema: Schema | None = None
        self._checked: dict[tuple[str, Split], tuple[Schema, TableExamples]] = {}
        """What `check` has made, until it is asked for."""

    def _site(self, name: str) -> Site:
        """A schema that is known by now has a say in the names, and so in which rows have a label."""
        if name not in self._sites:
            self._sites[name] = site = self._readers[name]()
            if self._schema:
                site.sheet.respell(self._schema.spellings)
            site.keep_labelled()
        return self._sites[name]

    def _split(self, site: Site) -> tuple[Indices, Indices]:
        if site.name not in self._splits:
            self._splits[site.name] = site.split(self._settings)
        return self._splits[site.name]

    @property
    def num_rows(self) -> int:
        return sum(len(self._site(name).rows) for name in self._readers)

    def task(self) -> Task:
        self._schema = self._rules.fixed_schema()  # a bad one is refused before any table is read
        task = self._rules.task(self.surveys(), self._console.warn)
        self.check(task)
        return task

    def resumed_task(self, stored: Task) -> Task:
        """The run keeps its schema. The clients' checksums show any change in the data."""
        if self._settings.schema_file and self._rules.fixed_schema() != stored.table:
            return self.task()
        self.check(stored)
        clients = [name for name in self._readers if self._is_large_enough(self._site(name))]
        return stored.model_copy(update={"clients": clients})

    def surveys(self) -> list[Survey]:
        names = self._console.progress(self._readers, "Reading sites")
        sites = [site for name in names if self._is_large_enough(site := self._site(name))]
        if not sites:
            raise InputError(
                f"No site has the {min_site_size(self._settings)} labelled rows that it needs. "
                "Check label and client-column."
            )
        return [self._survey(site) for site in self._console.progress(sites, "Summarising sites")]

    def _survey(self, site: Site) -> Survey:
        survey = Survey(site.name, column_names=site.sheet.names)
        if not self._settings.is_private:
            train, _ = self._split(site)
            survey.labels = tally(site.label_names(train))
            survey.profile = profile_site(site, train)
            if self._settings.folds:
                name_every_group(survey.profile, site)
        return survey

    def _is_large_enough(self, site: Site) -> bool:
        least = min_site_size(self._settings)
        if len(site.rows) < least:
            self._problems.add("small-site", site.name, least=least, what="usable rows")
        return len(site.rows) >= least

    def check(self, task: Task) -> None:
        assert task.table is not None
        self._schema = task.table
        names = [name for name in task.clients if name in self._readers]
        for site in map(self._site, self._console.progress(names, "Checking sites")):
            for split, rows in zip(get_args(Split), self._split(site), strict=True):
                self._checked[site.name, split] = task.table, self._examples(site, rows, task.table)
            if not self._rules.makes_schema:
                self._note_what_the_schema_lacks(site, task.table)
        self._check_people([*map(self._site, names)], task.table)
        self._problems.tell(self._console.warn)

    def _check_people(self, sites: list[Site], schema: Schema) -> None:
        for setting, name in self._settings.split_columns.items():
            if key_of(name) in map(key_of, schema.columns):  # the server knows no node's own
                raise RefusalError(f"'{name}' is its {setting}. Remove it from the schema.")
        if self._settings.id_column:
            ids = ([read_ids(s.sheet, r, self._settings) for r in self._split(s)] for s in sites)
            note_people_on_both_sides(ids, self._problems)
        elif self._settings.dataset == "table":
            if self._rules.is_dealt:  # a person's rows are then spread over the sites
                rows = np.sort(np.concatenate([site.rows for site in sites]))
                sites = [replace(sites[0], name="all clients", rows=rows)]
            for problem in check_repeats(sites):
                self._console.warn(problem)

    def _note_what_the_schema_lacks(self, site: Site, schema: Schema) -> None:
        for problem in compare_with_training(site.sheet, site.rows, schema):
            if self._settings.is_private:  # otherwise the sites are compared with each other
                self._console.warn(replace(problem, site=site.name))
        known = self._rules.roles.not_features | set(map(key_of, schema.columns))
        if unlisted := [name for name in site.sheet.names if key_of(name) not in known]:
            self._console.warn(Problem("not-in-schema", facts={"columns": listing(unlisted)}))

    def examples(self, task: Task, client: int, split: Split) -> Examples:
        assert task.table is not None
        self._schema = task.table
        site = self._site(task.clients[client])
        train, held = self._split(site)
        schema, examples = self._checked.pop((site.name, split), (None, None))
        if examples is None or schema != task.table:
            examples = self._examples(site, train if split == "train" else held, task.table)
        if not (std := level_of(self._settings.noise_std, client)):
            return examples
        seed = derive_seed(self._settings.seed, "noise", client, split)
        return Noisy(examples, std, self._settings.noise_fresh and split == "train", seed)

    def _examples(self, site: Site, rows: Indices, schema: Schema) -> TableExamples:
        labels = positions(site.label_names(rows), schema.labels)
        attributes = [
            (
                positions(site.attribute_names(a, rows), schema.groups[a.name]),
                len(schema.groups[a.name]),
            )
            for a in self._rules.roles.attributes
        ]
        known = np.all([labels >= 0, *(indices >= 0 for indices, _ in attributes)], axis=0)
        where = "no training row has" if self._rules.makes_schema else "the schema lacks"
        if not known.any():
            raise InputError(
                f"Site {site.name} is left without rows to train or to score on: they have a label "
                f"or group that {where} ({site.sheet.place(rows[0])}). Check its labels, or remove it."
            )
        if not known.all():
            first, count = site.sheet.place(rows[~known][0]), (~known).sum()
            self._problems.add("unknown-group", first, count, what="rows", where=where)
        groups = group_indices(labels, attributes)
        people = number_people(read_ids(site.sheet, rows[known], self._settings))
        encoded = encode(site.sheet, rows[known], schema)
        return TableExamples(labels[known], groups[known], encoded, people=people)
