"""One site's rows: which are usable, their labels, and which are held out."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_array, hash_pandas_object

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.sections import SplitSettings, TableSettings
from lipfed_flwr.core.problems import Problem, Problems
from lipfed_flwr.core.types import Indices, Marks
from lipfed_flwr.data.checks.missing_codes import find_missing_codes
from lipfed_flwr.data.fewest import Fewest
from lipfed_flwr.data.grouping import Attribute, parse_group_by
from lipfed_flwr.data.names import MISSING_NAME, Names, key_of, numbered
from lipfed_flwr.data.splitting import SiteRows, deal_out, number_people, split_site
from lipfed_flwr.data.tables.people import person_columns
from lipfed_flwr.data.tables.reading.sheet import Sheet
from lipfed_flwr.data.tables.reading.values import Kind
from lipfed_flwr.data.tables.split_columns import read_ids, read_sides
from lipfed_flwr.data.tables.text_column import rows_with_text, texts_in
from lipfed_flwr.data.text.ngrams import plain


@dataclass(frozen=True)
class Roles:
    """What each column is for."""

    label: str
    threshold: float | None = None
    attributes: list[Attribute] = field(default_factory=list)
    categorical: set[str] = field(default_factory=set)
    not_features: set[str] = field(default_factory=set)
    """Both sets hold `key_of` the names."""
    value_names: dict[str, dict[str, str]] = field(default_factory=dict)
    """Words for the codes of an attribute."""

    @classmethod
    def of(cls, settings: TableSettings) -> "Roles":
        unused = [settings.label, settings.client_column, *split_list(settings.drop_columns)]
        return cls(
            str(settings.label),
            settings.label_threshold,
            parse_group_by(settings.group_by),
            {key_of(name) for name in split_list(settings.categorical)},
            {key_of(name or "") for name in (*unused, *settings.split_columns.values())},
        )

    @property
    def threshold_labels(self) -> list[str]:
        return [f"{self.label} {sign} {self.threshold:.15g}" for sign in ("<=", ">")]


@dataclass
class Site:
    name: str
    sheet: Sheet
    roles: Roles
    rows: Indices
    person: list[str] | None = None
    """The columns that tell a row's person, once they have been looked for."""

    def find_people(self, passed_over: Collection[str | None] = ()) -> None:
        """Take `id-column`, or else look for one. With privacy on, no row may decide about another."""
        settings = self.sheet.settings
        if self.person is not None:
            return
        self.person = [settings.id_column] if settings.id_column else []
        if not (self.person or settings.is_private or "same-person" in settings.accepted):
            roles = [self.roles.label, settings.client_column, settings.split_column, *passed_over]
            roles.append(settings.text_column)
            unused = {key_of(name or "") for name in roles}
            columns = [
                self.sheet.column(n, "") for n in self.sheet.names if key_of(n) not in unused
            ]
            label = self.sheet.column(self.roles.label, "label")
            self.person = [column.name for column in person_columns(columns, label, self.rows)]

    def ids(self, rows: Indices) -> Names | None:
        """Return each row's person, or "" for one who has no other row."""
        self.find_people()
        columns = [self.sheet.column(name, "id-column") for name in self.person or ()]
        if len(columns) < 2:
            return read_ids(columns[0], rows) if columns else None
        cells = pd.DataFrame({column.name: column.names(rows) for column in columns})
        return np.asarray(hash_pandas_object(cells, index=False).astype(str), dtype=object)

    def own_problems(self, features: Collection[str] = ()) -> Iterator[Problem]:
        """Yield what shows in this site's rows alone."""
        if self.person and not self.sheet.settings.id_column:
            named = self.person[0] if len(self.person) == 1 else None
            sign = f"values of '{named}' repeat" if named else "whole rows repeat, or nearly so"
            yield Problem("same-person", self.name, named, {"sign": sign})
        cut = [a.name for a in self.roles.attributes if a.cuts]
        cut += [] if self.roles.threshold is None else [self.roles.label]
        for column in (
            self.sheet.column(name, "group-by") for name in dict.fromkeys([*features, *cut])
        ):
            values = column.values(Kind.NUMBER)[0][column.codes[self.rows]]
            for problem in find_missing_codes(column.name, values):
                has_it = values == float(problem.facts["value"])
                few = Fewest(self.sheet.settings.hide_below, number_people(self.ids(self.rows)))
                yield replace(problem, site=self.name, quotes_few=not few.are_enough(has_it))

    def label_names(self, rows: Indices) -> Names:
        """Return each row's label, or "" where it has none."""
        column = self.sheet.column(self.roles.label, "label")
        if self.roles.threshold is None:
            return column.names(rows)
        values = self.sheet.numbers(column, rows, Kind.NUMBER)
        names = np.array([*self.roles.threshold_labels, ""], dtype=object)
        return names[np.where(np.isnan(values), 2, values > self.roles.threshold)]

    def attribute_names(self, attribute: Attribute, rows: Indices) -> Names:
        """Return each row's value of an attribute. Rows without one are a group too."""
        column = self.sheet.column(attribute.name, "group-by")
        if not attribute.cuts:
            names = column.names(rows)
            words = {"": MISSING_NAME} | self.roles.value_names.get(key_of(attribute.name), {})
            for code, word in words.items():
                names[names == code] = word
            return names
        values = self.sheet.numbers(column, rows, Kind.NUMBER)
        bands = np.array([*attribute.bands, MISSING_NAME], dtype=object)
        return bands[np.where(np.isnan(values), -1, attribute.band_of(values))]

    def keep_those_with(self, what: str, has_one: Marks) -> None:
        """Leave out the rows that lack a label, or a score, for instance."""
        if len(lacking := self.rows[~has_one]):
            self.sheet.problems.add(
                "no-value", self.sheet.place(lacking[0]), len(lacking), what=what
            )
            self.rows = self.rows[has_one]

    def keep_labelled(self) -> None:
        self.keep_those_with("label", self.label_names(self.rows) != "")
        if self.sheet.settings.text_column:
            self.rows = rows_with_text(self.sheet, self.rows)

    def text_hashes(self, rows: Indices) -> Indices:
        """Return numbers that texts share if they differ only in case and spacing."""
        plain_texts = np.array([*map(plain, texts_in(self.sheet, rows))], object)
        return hash_array(plain_texts).view(np.int64)

    def split(self, settings: SplitSettings) -> tuple[Indices, Indices]:
        """Return the rows to train on and the rows to score on."""
        problems = self.sheet.problems
        train, held = split_site(self._to_split(settings, problems), settings, problems)
        return self.rows[train], self.rows[held]

    def dealt_out(self, settings: SplitSettings) -> list["Site"]:
        """Return made-up sites. Each will itself report the rows that it leaves out."""
        shares = deal_out(self._to_split(settings, Problems()), settings)
        return [replace(self, name=name, rows=self.rows[own]) for name, own in shares.items()]

    def _to_split(self, settings: SplitSettings, problems: Problems) -> SiteRows:
        known = SiteRows(
            self.name,
            numbered(self.label_names(self.rows)),
            place=lambda at: self.sheet.place(self.rows[at]),
            contents=lambda at: self._row_hashes()[at],
            ids=self.ids(self.rows),
            sides=read_sides(self.sheet, self.rows, settings, problems),
        )
        if not settings.text_column:
            return known
        copies = self.text_hashes(self.rows)
        if known.ids is None and known.sides is None:
            # A person's side follows from the ID alone, so all sites agree on a text's side too.
            return replace(known, ids=copies.astype(str).astype(object))
        return replace(known, copies=copies)

    def _row_hashes(self) -> NDArray[np.uint64]:
        """Hash each row's cells, in any order, and how many equal rows came before it."""
        columns = self.sheet.columns.values()
        cells = pd.DataFrame(dict(enumerate(hash_array(c.contents(self.rows)) for c in columns)))
        copy = cells.groupby(list(cells), sort=False).cumcount()
        unordered = pd.DataFrame(np.sort(cells.to_numpy(), axis=1)).assign(copy=copy)
        return hash_array(hash_pandas_object(unordered, index=False).to_numpy(np.uint64))
