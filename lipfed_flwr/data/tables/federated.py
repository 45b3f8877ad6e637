"""Tables as federated data: each site keeps some of its own rows for testing."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config.fields import level_of
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError, listing
from lipfed_flwr.core.problems import Problem, Problems, confirmed
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.core.schema import CategoryColumn, Schema
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.data.fewest import check_most_are_named
from lipfed_flwr.data.grouping import group_indices
from lipfed_flwr.data.holding_out import on_both_sides
from lipfed_flwr.data.names import key_of, positions
from lipfed_flwr.data.partition import check_sites
from lipfed_flwr.data.splitting import (
    count_people,
    min_site_size,
    note_people_on_both_sides,
    number_people,
)
from lipfed_flwr.data.survey import Kind, Survey
from lipfed_flwr.data.tables.encoding import Encoded, encode
from lipfed_flwr.data.tables.new_data import check_new_rows, without_stops
from lipfed_flwr.data.tables.people import is_identifier, is_named_like_id
from lipfed_flwr.data.tables.profile import name_every_group, profile_site
from lipfed_flwr.data.tables.rules import TableRules
from lipfed_flwr.data.tables.site import Site
from lipfed_flwr.data.tables.text_column import texts_in
from lipfed_flwr.data.text.examples import TextExamples, Texts
from lipfed_flwr.data.views import Noisy

_ROWS_FOR_A_THREAD = 5000
_TOTAL = re.compile(r"(?i)\b((sub)?totals?|sum|mean|average|median|overall|all)\b")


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
        self._least = min_site_size(self._settings)
        self._sites: dict[str, Site] = {}
        self._rows_in_file: dict[str, int] = {}
        self._splits: dict[str, tuple[Indices, Indices]] = {}
        self._schema: Schema | None = None
        self._texts: dict[str, Texts] = {}
        self._checked: dict[tuple[str, Split], tuple[Task, Examples]] = {}
        """What `check` has made, until it is asked for."""

    def _site(self, name: str) -> Site:
        """A schema that is known by now has a say in the names, and so in which rows have a label."""
        if name not in self._sites:
            self._sites[name] = site = self._readers[name]()
            if self._schema:
                site.sheet.respell(self._schema.spellings)
            self._rows_in_file[name] = len(site.rows)
            site.keep_labelled()
        return self._sites[name]

    def _split(self, site: Site) -> tuple[Indices, Indices]:
        if site.name not in self._splits:
            self._splits[site.name] = site.split(self._settings)
        return self._splits[site.name]

    def _sides(self, site: Site, task: Task) -> tuple[Indices, Indices]:
        return self._split(site) if site.name in task.clients else (site.rows[:0], site.rows)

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
        return stored.at_sites([n for n in self._readers if self._is_large_enough(self._site(n))])

    def surveys(self) -> list[Survey]:
        sites = self._usable(self._console.progress(self._readers, "Reading sites"))
        if not sites:
            cause = f"the {self._least} people with a label that it needs (hide-below)"
            raise InputError(f"No site has {cause}. Check label and client-column.").sent_as(
                f"it lacks {cause}."
            )
        return [self._survey(site) for site in self._console.progress(sites, "Summarising sites")]

    def _survey(self, site: Site) -> Survey:
        survey = Survey(site.name, column_names=site.sheet.names)
        if not self._settings.is_private:
            train, _ = self._split(site)
            survey.profile = profile = profile_site(site, train)
            survey.labels, survey.has_rare_labels = profile.labels.copy(), profile.has_rare_labels
            if self._settings.names_every_group:
                name_every_group(profile, site)
            survey.attributes = profile.attributes
            numbers = [c.name for c in profile.columns.values() if c.numbers > c.kinds[Kind.TEXT]]
            survey.problems = [*site.own_problems(numbers)]
        return survey

    def _is_large_enough(self, site: Site) -> bool:
        rows, least = len(site.rows), self._settings.hide_below
        return rows >= self._least and (
            not least or count_people(site.ids(site.rows), rows) >= least
        )

    def _usable(self, names: Iterable[str]) -> list[Site]:
        sites, lost, read = [], [], []
        with ThreadPoolExecutor() as pool:  # people are looked for while the next file is read
            for site in map(self._site, names):
                has_own_file = len(site.rows) > max(len(site.sheet.lines) / 2, _ROWS_FOR_A_THREAD)
                read.append((site, pool.submit(site.find_people) if has_own_file else None))
        for site, looking in read:
            if looking:
                looking.result()
            if self._is_large_enough(site):
                sites.append(site)
            elif self._rows_in_file[site.name] <= 2 and (
                not len(site.rows) or _TOTAL.search(site.name)
            ):
                self._problems.add("stray-site", site.name)
            else:
                facts = {"least": str(self._least), "what": "people with a label"}
                lost.append(Problem("lost-site", site.name, facts=facts))
        if sites:
            self._console.warn(*confirmed(lost, self._settings.accepted))
        return sites

    def check(self, task: Task) -> None:
        assert task.table is not None
        self._schema = task.table
        names = [name for name in task.sites if name in self._readers]
        for site in map(self._site, self._console.progress(names, "Checking sites")):
            for split, rows in zip(get_args(Split), self._sides(site, task), strict=True):
                self._checked[site.name, split] = task, self._examples(site, rows, task)
            if not task.text and (not self._rules.makes_schema or site.name in task.held_out):
                self._note_what_the_schema_lacks(site, task)
        for turn in task.turns:
            if turn.input_shape != task.input_shape:  # its held-out site has values of its own
                self._note_what_the_schema_lacks(self._site(turn.held_out[0]), turn)
        self._check_people([*map(self._site, names)], task, task.table)
        self._problems.tell(self._console.warn)

    def _check_people(self, sites: list[Site], task: Task, schema: Schema) -> None:
        for setting, name in self._settings.split_columns.items():
            if key_of(name) in map(key_of, schema.columns):  # the server knows no node's own
                raise RefusalError(f"'{name}' is its {setting}. Remove it from the schema.")
        for site in sites if self._settings.hide_below > 1 else ():
            _check_names_no_one(site, schema)
        if self._settings.id_column:
            ids = ([site.ids(rows) for rows in self._sides(site, task)] for site in sites)
            note_people_on_both_sides(task, ids, self._problems)
        if task.text and (self._settings.hold_out_sites or self._settings.split_columns):
            texts = ([site.text_hashes(rows) for rows in self._sides(site, task)] for site in sites)
            if copies := on_both_sides(task, texts):
                self._problems.add("scored-copy", "texts that several sites have", len(copies))

    def _note_what_the_schema_lacks(self, site: Site, task: Task) -> None:
        assert task.table is not None
        for problem in check_new_rows(site.sheet, {site.name: site.rows}, task):
            # Without privacy the sites have been compared with each other.
            if self._settings.is_private and problem.code != "missing-code":
                self._console.warn(without_stops(problem))
        known = self._rules.roles.not_features | set(map(key_of, task.table.columns))
        if unlisted := [name for name in site.sheet.names if key_of(name) not in known]:
            self._console.warn(Problem("not-in-schema", facts={"columns": listing(unlisted)}))

    def unlike_training(self, task: Task) -> Iterable[Problem]:
        site = self._site(task.clients[0])
        found = [*site.own_problems(), *check_new_rows(site.sheet, {site.name: site.rows}, task)]
        self._problems.tell(self._console.warn)
        return found

    def examples(self, task: Task, client: int, split: Split) -> Examples:
        assert task.table is not None
        self._schema = task.table
        site, place = self._site(task.sites[client]), task.place_of(client)
        train, held = self._sides(site, task)
        checked, examples = self._checked.pop((site.name, split), (task, None))
        if examples is None or (checked.table, checked.clients) != (task.table, task.clients):
            examples = self._examples(site, train if split == "train" else held, task)
        if not (std := level_of(self._settings.noise_std, place)):
            return examples
        seed = derive_seed(self._settings.seed, "noise", place, split)
        return Noisy(examples, std, self._settings.noise_fresh and split == "train", seed)

    def _examples(self, site: Site, rows: Indices, task: Task) -> Examples:
        schema = task.table
        assert schema is not None
        labels = positions(site.label_names(rows), schema.labels)
        attributes = [
            (
                positions(site.attribute_names(a, rows), schema.groups[a.name]),
                len(schema.groups[a.name]),
            )
            for a in self._rules.roles.attributes
        ]
        known = np.all([labels >= 0, *(indices >= 0 for indices, _ in attributes)], axis=0)
        where = "no site names" if self._rules.makes_schema else "the schema lacks"
        if self._rules.makes_schema and rows is self._split(site)[0]:
            check_most_are_named(site.name, known, self._settings.hide_below)
        if len(rows) and not known.any():
            raise InputError(
                f"Site {site.name} is left without rows to train or to score on: they have a label "
                f"or group that {where} ({site.sheet.place(rows[0])}). Check its labels, or remove it."
            )
        if not known.all():
            first, count = site.sheet.place(rows[~known][0]), (~known).sum()
            self._problems.add("unknown-group", first, count, what="rows", where=where)
        groups = group_indices(labels, attributes)
        people = number_people(site.ids(rows[known]))
        if task.text:
            if site.name not in self._texts:
                self._texts[site.name] = Texts(
                    texts_in(site.sheet, site.rows), task, self._settings
                )
            texts, places = self._texts[site.name], site.rows.searchsorted(rows[known])
            return TextExamples(labels[known], groups[known], texts, places, people=people)
        encoded = encode(site.sheet, rows[known], schema)
        return TableExamples(labels[known], groups[known], encoded, people=people)


def _check_names_no_one(site: Site, schema: Schema) -> None:
    """A schema that lists names as a feature's values would have the update tell who is here."""
    person, settings = set(map(key_of, site.person or ())), site.sheet.settings
    for name, spellings in schema.spellings.items():
        if key_of(name) in person and "" in spellings.values():
            raise RefusalError(f"'{name}' tells its people apart. Remove it from [spellings].")
    for name, rule in schema.columns.items():
        is_listed = isinstance(rule, CategoryColumn) and rule.width and is_named_like_id(name)
        if not is_listed or Problem("identifier", column=name).is_among(settings.accepted):
            continue
        # With privacy on, no row may decide about the others.
        column = None if settings.is_private else site.sheet.column(name, "a feature")
        if column and (person == {key_of(name)} or is_identifier(column, site.rows)):
            raise RefusalError(
                f"The column '{name}' looks like names or IDs at site {site.name}, and would be a "
                f"feature. List it in drop-columns, or add identifier:{name} to accept."
            )
