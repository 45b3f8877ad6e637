"""Each quicker path gives what the general one gives."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from lipfed_flwr.data.tables.reading.formats import cell_text
from lipfed_flwr.data.tables.reading.notation import FEW
from lipfed_flwr.data.tables.reading.sheet import frame_cells
from lipfed_flwr.data.tables.reading.values import Column, Kind

PLAIN = ["1", "-2.50", "0.125", "1.23456", "1,5", "1234,567", "7e-3", "007", "9" * 30]


@pytest.mark.parametrize("cells", [PLAIN, [*PLAIN, "", " 4", "NA", "-", "1,500", "<8", "x", "5\n"]])
def test_a_short_column_is_read_like_the_start_of_a_long_one(cells):
    longer = [*cells, "", *map(str, range(100, 100 + FEW))]
    short, long = (
        Column("a", pa.array(c), {"", "na"}, False, lambda kind: 0) for c in (cells, longer)
    )
    assert short.is_plain == (cells == PLAIN) and not long.is_plain
    for read in (lambda c: c.text_kinds, lambda c: c.text_names, lambda c: c.values(Kind.NUMBER)):
        np.testing.assert_array_equal(read(short), np.asarray(read(long))[..., : len(cells)])


def test_a_frames_numbers_are_written_as_each_would_be_alone():
    random = np.random.default_rng(0)
    numbers = random.normal(size=4000) * 10.0 ** random.integers(-12, 20, 4000)
    edges = [0.0, 1e-4, 9.9e-5, 1e9 - 0.5, 1e9 + 0.5, 1.234, np.inf, -np.inf]
    numbers = [*numbers.tolist(), *numbers.round(3).tolist(), *edges]
    [(_, texts)] = frame_cells(pd.DataFrame({"x": [*numbers, np.nan]}), "a frame")
    assert texts.to_pylist() == [*map(cell_text, numbers), ""]
