"""One site's rows: which are usable, their labels, and which are held out."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_array, hash_pandas_object

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.grouping import Attribute
from lipfed_flwr.data.left_out import LeftOut
from lipfed_flwr.data.names import MISSING_NAME, Names, key_of, numbered
from lipfed_flwr.data.splitting import SiteRows, deal_out, split_site
from lipfed_flwr.data.tables.reading.sheet import Sheet
from lipfed_flwr.data.tables.reading.values import Kind
from lipfed_flwr.data.tables.split_columns import read_ids, read_sides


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

    @property
    def threshold_labels(self) -> list[str]:
        return [f"{self.label} {sign} {self.threshold:.15g}" for sign in ("<=", ">")]


@dataclass
class Site:
    name: str
    sheet: Sheet
    roles: Roles
    rows: Indices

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

    def keep(self, usable: NDArray[np.bool_], reason: str, left_out: LeftOut) -> None:
        if not usable.all():
            left_out.add(reason, self.sheet.place(self.rows[~usable][0]), int((~usable).sum()))
            self.rows = self.rows[usable]

    def split(self, settings: Settings, left_out: LeftOut) -> tuple[Indices, Indices]:
        """Return the rows to train on and the rows to score on."""
        train, held = split_site(self._to_split(settings, left_out), settings, left_out)
        return self.rows[train], self.rows[held]

    def dealt_out(self, settings: Settings) -> list["Site"]:
        """Return made-up sites. Each will itself report the rows that it leaves out."""
        shares = deal_out(self._to_split(settings, LeftOut()), settings)
        return [replace(self, name=name, rows=self.rows[own]) for name, own in shares.items()]

    def _to_split(self, settings: Settings, left_out: LeftOut) -> SiteRows:
        return SiteRows(
            self.name,
            numbered(self.label_names(self.rows)),
            place=lambda at: self.sheet.place(self.rows[at]),
            contents=lambda at: self._row_hashes()[at],
            ids=read_ids(self.sheet, self.rows, settings),
            sides=read_sides(self.sheet, self.rows, settings, left_out),
        )

    def _row_hashes(self) -> NDArray[np.uint64]:
        """Hash each row's cells, in any order, and how many equal rows came before it."""
        columns = self.sheet.columns.values()
        cells = pd.DataFrame(dict(enumerate(hash_array(c.contents(self.rows)) for c in columns)))
        copy = cells.groupby(list(cells), sort=False).cumcount()
        unordered = pd.DataFrame(np.sort(cells.to_numpy(), axis=1)).assign(copy=copy)
        return hash_array(hash_pandas_object(unordered, index=False).to_numpy(np.uint64))
