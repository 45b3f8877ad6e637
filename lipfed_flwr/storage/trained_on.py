"""Checksums by which an audit recognises a simulated run's training data. They hold no row."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_array
from scipy.special import bdtrc

from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.formats import files_below, is_table
from lipfed_flwr.core.schema import CategoryColumn, Schema
from lipfed_flwr.core.task import NGRAMS, Task
from lipfed_flwr.core.types import Indices, Weights
from lipfed_flwr.data.examples import Examples, Features
from lipfed_flwr.metrics.intervals import wilson_interval
from lipfed_flwr.storage.checksummed_file import DamagedError, read_checksummed, write_checksummed
from lipfed_flwr.storage.run_folder import CLIENT_STATE

_FILE, _FEATURES_IN_A_BATCH = "trained-on.safetensors", 2**20
_FALSE_STOPS, _MIN_ROWS_IN_A_TOTAL = 0.001, 50


def gap_places(schema: Schema | None) -> dict[str, int]:
    """Return the feature that marks a missing cell, for each column that has one."""
    places, end = {}, 0
    rules = schema.columns.items() if schema else {}.items()
    for name, rule in sorted(rules, key=lambda item: item[1].type == "category"):
        if isinstance(rule, CategoryColumn) and "" in rule.values:
            places[name] = end + rule.values.index("")
        elif not isinstance(rule, CategoryColumn) and rule.missing:
            places[name] = end + 1
        end += rule.width
    return places


def sketch(features: Features, task: Task) -> Indices:
    """Return [rows, 2]: a checksum of 32 bits, and the number of missing cells."""
    if task.text == NGRAMS:
        rows: Any = features  # in which each text has some n-grams
        sums = np.add.reduceat(_odd_numbers(rows.shape[1])[rows.indices], rows.indptr[:-1])
        return np.outer((hash_array(sums) >> np.uint64(32)).astype(np.int64), [1, 0])
    cells = features.reshape(-1, np.prod(task.input_shape)) + np.float32(0)  # -0 becomes 0
    weights = _odd_numbers(cells.shape[1])
    checksums = hash_array(np.einsum("ij,j->i", cells.view(np.uint32), weights)) >> np.uint64(32)
    gaps = (cells[:, [*gap_places(task.table).values()]] > 0).sum(axis=1)
    return np.column_stack([checksums.astype(np.int64), gaps])


@cache
def _odd_numbers(count: int) -> NDArray[np.uint64]:
    return hash_array(np.arange(1, count + 1)) | np.uint64(1)


def total_of(rows: Indices, labels: Indices) -> int:
    """Return one checksum for some labelled rows, whatever their order."""
    return int(hash_array(rows[:, 0] << 16 | labels).sum())


def file_checksums(data: str) -> set[str]:
    """Return those of a file, or of a folder and of each table and folder in it."""
    if is_frame(data):
        return {data}
    path = Path(data)
    if not path.is_dir():
        with path.open("rb") as file:
            return {hashlib.file_digest(file, "sha256").hexdigest()}
    parts = [e for e in visible_entries(path) if e.is_dir() or is_table(e)]
    each = {file: min(file_checksums(str(file))) for file in files_below(path)}
    found = ([each[f] for f in each if f.is_relative_to(part)] for part in (path, *parts))
    joined = ("".join(sorted(own)) for own in found if own)
    return {
        text if len(text) == 64 else hashlib.sha256(text.encode()).hexdigest() for text in joined
    }


def remember(folder: Path, task: Task, files: set[str], sides: dict[str, Examples]) -> None:
    """Store one client's record. `sides` has its train and evaluate examples, or nothing."""
    size = 1024 if task.text else _FEATURES_IN_A_BATCH // np.prod(task.input_shape) + 1
    places = gap_places(task.table)
    arrays, gaps, total = dict[str, Indices](), np.zeros(len(places), np.int64), 0
    for side, examples in sides.items():
        parts = []
        for rows in np.split(np.arange(len(examples)), range(size, len(examples), size)):
            parts.append(sketch(features := examples.features(rows, None), task))
            gaps += (features[:, [*places.values()]] > 0).sum(axis=0) if places else 0
        total += total_of(found := np.concatenate(parts), examples.labels)
        arrays[side] = np.sort(found[:, 0]) if side == "train" else found[np.argsort(found[:, 0])]
    stored = {name: array.astype(np.uint32) for name, array in arrays.items()} | {"gaps": gaps}
    facts = {"files": sorted(files), "total": total, "rows": sum(map(len, sides.values()))}
    write_checksummed(folder / _FILE, stored, facts, durable=False)


@dataclass(frozen=True)
class TrainedOn:
    """The records of all clients. An old or a deployed run has none, and a private one only files."""

    files: set[str]
    totals: list[int]
    rows: Indices
    by_client: list[Weights]

    @classmethod
    def read(cls, run: Path, clients: int) -> Self:
        records = []
        for client in range(clients):
            with suppress(DamagedError):
                records.append(read_checksummed(run / CLIENT_STATE / str(client) / _FILE))
        files = {checksum for _, facts in records for checksum in facts["files"]}
        records = [(arrays, facts) for arrays, facts in records if facts["rows"]]
        totals, rows = ([facts[name] for _, facts in records] for name in ("total", "rows"))
        return cls(files, totals, np.array(rows), [arrays for arrays, _ in records])

    def old_parts(self, rows: Indices, labels: Indices, parts: list[Indices]) -> list[bool]:
        """Tell which parts of some sketched rows the run trained on.

        Where few rows are distinct, new ones match too. The run's test rows show how often, given
        the number of missing cells, and a part must be clearly above twice that. One that is a whole
        site of the run, or all of them, is recognised in any case.
        """
        train, test = (
            np.concatenate([a[s] for a in self.by_client]) for s in ("train", "evaluate")
        )
        test = np.unique(test, axis=0)
        is_hit, chance = np.isin(test[:, 0], train), np.ones(len(rows))
        if not len(test):  # then the training rows show how often one matches another
            upper = wilson_interval(pd.Series(train).duplicated(keep=False).sum(), len(train))[1]
            chance[rows[:, 1] == 0] = 1 - (1 - upper) ** 2
        for gaps in np.unique(rows[:, 1]) if len(test) else ():
            alike = np.array([test[:, 1] == gaps, test[:, 1] >= gaps])
            upper = np.fmin.reduce(wilson_interval((alike & is_hit).sum(1), alike.sum(1))[1])
            chance[rows[:, 1] == gaps] = 1 - (1 - upper) ** 2
        is_telling = (chance < 0.9) & ~np.isin(rows[:, 0], test[:, 0])
        is_hit, found = np.isin(rows[:, 0], train), []
        totals = {total % 2**64 for total in (*self.totals, sum(self.totals))}
        for part in parts:
            is_copy = (
                len(part) >= _MIN_ROWS_IN_A_TOTAL and total_of(rows[part], labels[part]) in totals
            )
            part = part[is_telling[part]]
            part = part[np.unique(rows[part, 0], return_index=True)[1]]
            hits = is_hit[part].sum()
            p_value = bdtrc(hits - 1, len(part), chance[part].mean()) if hits else 1
            found.append(bool(is_copy or p_value < _FALSE_STOPS / len(parts)))
        return found
