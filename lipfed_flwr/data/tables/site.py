"""One site's rows of a table: which are usable, and their labels, groups, people, sides and texts."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pandas as pd
from pandas.util import hash_array, hash_pandas_object

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.types import Indices, Marks
from lipfed_flwr.data.checks.columns import find_missing_codes
from lipfed_flwr.data.fewest import Fewest
from lipfed_flwr.data.grouping import Attribute, Roles
from lipfed_flwr.data.names import MISSING_NAME, MISSING_WORDS, Names, key_of
from lipfed_flwr.data.splitting import SIDE_NAMES, Hashes, Records, Side, number_people
from lipfed_flwr.data.survey import Kind
from lipfed_flwr.data.tables.people import person_columns
from lipfed_flwr.data.tables.reading.sheet import Sheet
from lipfed_flwr.data.text.ngrams import MAX_CHARACTERS, plain

_TOTAL = re.compile(r"(?i)\b((sub)?totals?|sum|mean|average|median|overall|all)\b")
_WHOLE_NUMBER = re.compile(r"(?a)([1-9]\d{0,2}(?:[,. ]\d{3})+)|(\d+)[.,]0+")


@dataclass
class Site:
    name: str
    sheet: Sheet
    roles: Roles
    rows: Indices
    person: list[str] | None = None
    """The columns that tell a row's person, once they have been looked for."""
    is_stray: bool = False

    def keep_those_with(self, what: str, has_one: Marks) -> None:
        """Leave out the rows that lack a label, or a score, for instance."""
        self.sheet.note("no-value", self.rows[~has_one], what=what)
        self.rows = self.rows[has_one]

    def keep_labelled(self) -> None:
        is_tiny = len(self.rows) <= 2
        self.keep_those_with("label", self.labels() != "")
        if self.sheet.settings.text_column:
            self.rows = rows_with_text(self.sheet, self.rows)
        self.is_stray = is_tiny and (not len(self.rows) or bool(_TOTAL.search(self.name)))

    def records(self) -> Records:
        site = Records(
            self.name,
            self.rows,
            self.labels(),
            {attribute: self.values_of(attribute) for attribute in self.roles.attributes},
            self.sheet.place,
            lambda rows: self._row_hashes()[self.rows.searchsorted(rows)],
            ids=self.ids(),
            sides=self._sides(),
            is_stray=self.is_stray,
        )
        if self.sheet.settings.text_column:
            texts = np.array([*map(plain, texts_in(self.sheet, self.rows))], object)
            site.copies = hash_array(texts).view(np.int64)
        return site

    def labels(self) -> Names:
        """Return each row's label, or "" where it has none."""
        column = self.sheet.column(self.roles.label, "label")
        if self.roles.threshold is None:
            return column.names(self.rows)
        return self.roles.cut_labels(self.sheet.numbers(column, self.rows, Kind.NUMBER))

    def values_of(self, attribute: Attribute) -> Names:
        """Return each row's value of a `group-by` column. Rows without one are a group too."""
        column = self.sheet.column(attribute.name, "group-by")
        if attribute.cuts:
            return attribute.bands_of(self.sheet.numbers(column, self.rows, Kind.NUMBER))
        names = column.names(self.rows)
        words = {"": MISSING_NAME} | self.roles.value_names.get(key_of(attribute.name), {})
        for code, word in words.items():
            names[names == code] = word
        return names

    def find_people(self, passed_over: Collection[str] = ()) -> None:
        """Take `id-column`, or else look for one. With privacy on, no row may decide about another."""
        sheet, settings = self.sheet, self.sheet.settings
        if self.person is not None:
            return
        self.person = [settings.id_column] if settings.id_column else []
        if not (self.person or settings.is_private or "same-person" in settings.accepted):
            roles = self.roles.label, settings.client_column, settings.split_column
            unused = {key_of(name or "") for name in (*roles, settings.text_column, *passed_over)}
            columns = [sheet.column(name, "") for name in sheet.names if key_of(name) not in unused]
            label = sheet.column(self.roles.label, "label")
            self.person = [column.name for column in person_columns(columns, label, self.rows)]

    def ids(self) -> Names | None:
        """Return each row's person, or "" for one who has no other row."""
        self.find_people()
        if not (columns := [self.sheet.column(name, "id-column") for name in self.person or ()]):
            return None
        if len(columns) > 1:
            cells = pd.DataFrame({column.name: column.names(self.rows) for column in columns})
            return np.asarray(hash_pandas_object(cells, index=False).astype(str), dtype=object)
        ids = np.array([*map(_as_id, columns[0].cells(self.rows))], object)
        if self.sheet.is_private:  # missing-values must not move a row
            return np.where(pd.Index(ids).isin(MISSING_WORDS), "", ids)
        return np.where(columns[0].is_missing[columns[0].codes[self.rows]], "", ids)

    def own_problems(self, features: Collection[str] = ()) -> Iterator[Problem]:
        """Yield what shows in this site's rows alone."""
        if self.person and not self.sheet.settings.id_column:
            named = self.person[0] if len(self.person) == 1 else None
            sign = f"values of '{named}' repeat" if named else "whole rows repeat, or nearly so"
            yield Problem("same-person", self.name, named, {"sign": sign})
        cut = [attribute.name for attribute in self.roles.attributes if attribute.cuts]
        cut += [] if self.roles.threshold is None else [self.roles.label]
        for name in dict.fromkeys([*features, *cut]):
            column = self.sheet.column(name, "group-by")
            values = column.values(Kind.NUMBER)[0][column.codes[self.rows]]
            for problem in find_missing_codes(column.name, values):
                has_it = values == float(problem.facts["value"])
                few = Fewest(self.sheet.settings.hide_below, number_people(self.ids()))
                yield replace(problem, site=self.name, quotes_few=not few.are_enough(has_it))

    def _sides(self) -> Indices | None:
        """Return each row's `Side`, if `split-column` or `test-after` chooses it."""
        sheet, rows, settings = self.sheet, self.rows, self.sheet.settings
        if settings.split_column:
            column = sheet.column(settings.split_column, "split-column")
            by_text = [SIDE_NAMES.get(key_of(text), Side.UNUSED) for text in column.texts]
            sides = np.array(by_text)[column.codes[rows]]
            unknown = rows[(sides == Side.UNUSED) & (column.names(rows) != "")]
            if len(unknown) and not settings.is_private:  # a refusal would tell of that one record
                raise InputError(
                    f"{sheet.place(unknown[0])}, column '{column.name}': "
                    f"'{column.names(unknown)[0][:40]}' is no side of a split. Write train, validation "
                    "or test, or leave the cell empty to leave the row out."
                )
            return sides
        if settings.test_after:
            name, _, limit = settings.test_after.rpartition("=")
            column = sheet.column(name, "test-after")
            if "-" in limit[1:]:  # whole days, so that noon on that day is not after it
                values = np.floor(sheet.numbers(column, rows, Kind.DATE))
                values -= (date.fromisoformat(limit) - date(1970, 1, 1)).days
            else:
                values = sheet.numbers(column, rows, Kind.NUMBER) - float(limit)
            return np.select([values > 0, values <= 0], [Side.TEST, Side.TRAIN], Side.UNUSED)
        return None

    def _row_hashes(self) -> Hashes:
        """Hash each row's cells, in any order, and how many equal rows came before it."""
        columns = (self.sheet.column(name, "") for name in self.sheet.names)
        hashes = (hash_array(column.contents[column.codes[self.rows]]) for column in columns)
        cells = pd.DataFrame(dict(enumerate(hashes)))
        copy = cells.groupby(list(cells), sort=False).cumcount()
        unordered = pd.DataFrame(np.sort(cells.to_numpy(), axis=1)).assign(copy=copy)
        return hash_array(hash_pandas_object(unordered, index=False).to_numpy(np.uint64))


def _as_id(text: str) -> str:
    """An ID is the same whatever its case, and 1,000 and 1000.0 are 1000."""
    text = unicodedata.normalize("NFKC", text).casefold()
    if number := _WHOLE_NUMBER.fullmatch(text):
        return number[2] or re.sub(r"\D", "", text)
    return text


def rows_with_text(sheet: Sheet, rows: Indices) -> Indices:
    """Leave out the rows without a text, and count those that are too long. NA or null is a text."""
    lengths = np.array([*map(len, texts_in(sheet, rows))])
    sheet.note("no-value", rows[lengths == 0], what="text")
    sheet.note("long-text", rows[lengths > MAX_CHARACTERS], most=f"{MAX_CHARACTERS:,}")
    return rows[lengths > 0]


def texts_in(sheet: Sheet, rows: Indices) -> list[str]:
    return list(sheet.column(str(sheet.settings.text_column), "text-column").cells(rows))
