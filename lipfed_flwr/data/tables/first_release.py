"""How the first release read a table, so that its runs predict and resume as they did."""

import re

import numpy as np

from lipfed_flwr.core.schema import Schema
from lipfed_flwr.core.types import Marks
from lipfed_flwr.data.names import NO_VALUE_MARKS, Names, positions
from lipfed_flwr.data.tables.reading.values import Column, Kind
from lipfed_flwr.data.tables.site import Site


def first_release_names(column: Column) -> Names:
    """Return each distinct text's name, with 1e3 as 1000, and dates as 2024-01-31."""
    is_mark = column.texts.str.lower().isin(NO_VALUE_MARKS)
    kinds = np.where(is_mark, Kind.GAP, column.text_kinds)
    if column.unit:  # such a column was text
        kinds[kinds > Kind.GAP] = Kind.TEXT
    if not column.each_alone and kinds.max() in (Kind.NUMBER, Kind.DATE):
        kinds[kinds == Kind.GAP] = Kind.MISSING
    names = np.where(kinds == Kind.MISSING, "", column.texts.to_numpy(object))
    numbers, days = column.values(Kind.NUMBER)[0], column.values(Kind.DATE)[0]
    for index in np.flatnonzero((kinds == Kind.NUMBER) & (np.abs(numbers) < 1e15)):
        if not re.fullmatch(r"0\d.*|\d+\.\d*[1-9]0+", names[index]):
            names[index] = f"{numbers[index]:z.15g}"
    for index in np.flatnonzero((kinds == Kind.DATE) & (days % 1 == 0)):
        names[index] = str(np.datetime64(int(days[index]), "D"))
    return names


def is_old_total(site: Site, schema: Schema) -> Marks:
    """Mark the rows of totals that it left out, where they have no label of the schema's."""
    first = site.sheet.column(site.sheet.names[0], "the first")
    is_total = first.matches(r"(?i)^(?:(?:\S+ ){0,3}(?:sub)?totals?|sum|mean|average) ?:?$")
    is_unknown = positions(site.label_names(site.rows), schema.labels) < 0
    return is_total[first.codes[site.rows]] & is_unknown
