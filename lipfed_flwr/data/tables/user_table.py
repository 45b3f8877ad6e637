"""`dataset = table`: one file, with or without a site column, or a folder with one file per site."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from lipfed_flwr.config.fields import level_of
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError, listing
from lipfed_flwr.core.problems import Problem, Problems
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.core.schema import CategoryColumn, Schema
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Examples, Features, Split
from lipfed_flwr.data.names import key_of
from lipfed_flwr.data.sites import SitesOfRecords
from lipfed_flwr.data.splitting import Records, deal_out
from lipfed_flwr.data.survey import Kind, Survey
from lipfed_flwr.data.tables.encoding import Encoded, check_new_rows, encode
from lipfed_flwr.data.tables.finding import as_found, is_to_be_dealt, training_sites
from lipfed_flwr.data.tables.people import is_identifier, is_named_like_id
from lipfed_flwr.data.tables.profile import profile_site
from lipfed_flwr.data.tables.rules import TableRules
from lipfed_flwr.data.tables.site import Site, texts_in
from lipfed_flwr.data.text.examples import TextExamples, Texts
from lipfed_flwr.data.views import Noisy

_ROWS_FOR_A_THREAD = 5000


def open_table(
    settings: DataSettings, console: Console, node: str | None = None
) -> "FederatedTable":
    is_dealt, problems = not node and is_to_be_dealt(settings), Problems()
    rules = TableRules.of(settings, is_dealt)
    console.say(f"Data: {settings.data}")
    if (settings.noise_std or settings.noise_fresh) and not is_dealt:
        raise InputError(
            "Noise on a table is for made-up sites: one file, with num-clients and without "
            "client-column. Leave out noise-std and noise-fresh."
        )
    sites = training_sites(settings, node, problems, console)
    if is_dealt:
        (whole := sites[0].read()).keep_labelled()
        shares = deal_out(whole.records(), settings)
        sites = [as_found(replace(whole, name=n, rows=whole.rows[at])) for n, at in shares.items()]
    return FederatedTable(rules, dict(sites), problems, console)


@dataclass
class TableExamples(Examples):
    encoded: Encoded

    def features(self, rows: Indices, epoch: int | None) -> Features:
        return self.encoded.features(rows)

    @property
    def nbytes(self) -> int:
        return self.encoded.numbers.nbytes + self.encoded.ones.nbytes


class FederatedTable(SitesOfRecords):
    """`readers` read one site each, when it is needed, so a worker reads only what it serves."""

    def __init__(
        self,
        rules: TableRules,
        readers: dict[str, Callable[[], Site]],
        problems: Problems,
        console: Console,
    ) -> None:
        super().__init__(rules.settings, console, problems, readers)
        self._rules, self._readers = rules, readers
        self._tables: dict[str, Site] = {}
        self._texts: dict[str, Texts] = {}
        self._schema: Schema | None = None

    def _follow(self, task: Task) -> None:
        self._schema = task.table

    def _table(self, name: str) -> Site:
        """A schema that is known by now has a say in the names, and so in which rows have a label."""
        if name not in self._tables:
            self._tables[name] = table = self._readers[name]()
            table.sheet.respell(self._schema.spellings if self._schema else {})
            table.keep_labelled()
        return self._tables[name]

    def _site(self, name: str) -> Records:
        if name not in self._sites:
            self._sites[name] = self._table(name).records()
        return self._sites[name]

    @property
    def num_rows(self) -> int:
        return sum(len(self._table(name).rows) for name in self._names)

    def task(self) -> Task:
        self._schema = self._rules.fixed_schema()  # a bad one is refused before any table is read
        task = self._rules.task(self.surveys(), self._console.warn)
        self.check(task)
        return task

    def resumed_task(self, stored: Task) -> Task:
        is_edited = self._settings.schema_file and self._rules.fixed_schema() != stored.table
        return self.task() if is_edited else super().resumed_task(stored)

    def surveys(self) -> list[Survey]:
        with ThreadPoolExecutor() as pool:  # people are looked for while the next file is read
            looking = [
                pool.submit(table.find_people)
                for table in map(self._table, self._console.progress(self._names, "Reading sites"))
                if len(table.rows) > max(len(table.sheet.lines) / 2, _ROWS_FOR_A_THREAD)
            ]
        for future in looking:
            future.result()
        return super().surveys()

    def _survey(self, site: Records) -> Survey:
        survey, table = super()._survey(site), self._table(site.name)
        survey.column_names = table.sheet.names
        if not self._settings.is_private:
            survey.profile = profile_site(table, self._split(site.name)[0], survey)
            columns = survey.profile.columns.values()
            numbers = [
                column.name for column in columns if column.numbers > column.kinds[Kind.TEXT]
            ]
            survey.problems = [*table.own_problems(numbers)]
        return survey

    def check(self, task: Task) -> None:
        super().check(task)
        schema, settings = task.table, self._settings
        assert schema is not None
        for setting, name in settings.split_columns.items():
            if key_of(name) in map(key_of, schema.columns):  # the server knows no node's own
                raise RefusalError(f"'{name}' is its {setting}. Remove it from the schema.")
        for table in (self._table(name) for name in task.sites if name in self._readers):
            is_new = settings.schema_file or settings.is_private or table.name in task.held_out
            if is_new and not task.text:
                self._note_what_the_schema_lacks(table, task)
            if settings.hide_below > 1:
                _check_names_no_one(table, schema)
        for turn in task.turns:
            if turn.input_shape != task.input_shape:  # its held-out site has values of its own
                self._note_what_the_schema_lacks(self._table(turn.held_out[0]), turn)
        self._problems.tell(self._console.warn)

    def _note_what_the_schema_lacks(self, site: Site, task: Task) -> None:
        assert task.table is not None
        for problem in check_new_rows(site.sheet, {site.name: site.rows}, task):
            # Without privacy the sites have been compared. With it, no row may stop the run.
            if self._settings.is_private and problem.code != "missing-code":
                code = "unlike-schema" if "own" in problem.facts else problem.code
                self._console.warn(replace(problem, code=code))
        known = self._rules.roles.not_features | set(map(key_of, task.table.columns))
        if unlisted := [name for name in site.sheet.names if key_of(name) not in known]:
            self._console.warn(Problem("not-in-schema", facts={"columns": listing(unlisted)}))

    def unlike_training(self, task: Task) -> Iterable[Problem]:
        site = self._table(task.clients[0])
        found = [*site.own_problems(), *check_new_rows(site.sheet, {site.name: site.rows}, task)]
        self._problems.tell(self._console.warn)
        return found

    def _examples(
        self, task: Task, client: int, split: Split, site: Records, labels: Indices, groups: Indices
    ) -> Examples:
        assert task.table is not None
        table, settings, place = self._table(site.name), self._settings, task.place_of(client)
        examples: Examples
        if task.text:
            if site.name not in self._texts:
                self._texts[site.name] = Texts(texts_in(table.sheet, table.rows), task, settings)
            texts, rows = self._texts[site.name], table.rows.searchsorted(site.rows)
            examples = TextExamples(labels, groups, texts, rows, people=site.people)
        else:
            encoded = encode(table.sheet, site.rows, task.table)
            examples = TableExamples(labels, groups, encoded, people=site.people)
        if not (std := level_of(settings.noise_std, place)):
            return examples
        seed = derive_seed(settings.seed, "noise", place, split)
        return Noisy(examples, std, settings.noise_fresh and split == "train", seed)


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
