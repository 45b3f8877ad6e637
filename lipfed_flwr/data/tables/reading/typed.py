"""Parquet and Stata, whose columns have names and types."""

import struct
import warnings
from pathlib import Path
from urllib.parse import unquote

import pandas as pd

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.formats import is_table, refuse_unread
from lipfed_flwr.data.tables.reading.records import check_width

MAX_PARQUET_CELLS = 500_000_000


def read_parquet(path: Path) -> pd.DataFrame:
    """Read a file, or a folder of parts. A folder named `site=A` adds that column, as text."""
    from pyarrow import parquet  # slow to import

    parts, cells = [], 0
    for part in _parts(path):
        with parquet.ParquetFile(part) as file:
            check_width(str(part), file.metadata.num_columns)
            cells += file.metadata.num_rows * file.metadata.num_columns
            if cells > MAX_PARQUET_CELLS:
                raise InputError(f"{path} has over {MAX_PARQUET_CELLS:,} cells. Drop some columns.")
            parts.append(frame := file.read().to_pandas(ignore_metadata=True))
        for name, _, value in (name.partition("=") for name in part.relative_to(path).parts[:-1]):
            frame[unquote(name)] = unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
    whole: pd.DataFrame = pd.concat(parts, ignore_index=True)
    return whole.drop(columns=[name for name in whole if str(name).startswith("__index_level_")])


def _parts(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "_delta_log").exists():  # its old files would count rows twice
        raise InputError(f"{path} is a Delta Lake table, which is not read. Save it as Parquet.")
    entries = [entry for entry in visible_entries(path) if not entry.name.startswith("_")]
    refuse_unread(entries)
    if not (parts := [part for e in entries if e.is_dir() or is_table(e) for part in _parts(e)]):
        raise InputError(f"{path} holds no Parquet file. Restore its rows, or remove it.")
    return parts


def read_stata(path: Path) -> pd.DataFrame:
    """Values come as their labels, where they have any."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return pd.read_stata(path, compression=None, order_categoricals=False)
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"Cannot read {path} as a Stata file ({cause}). Save it as CSV.") from None
