"""A DataFrame as `data`. Settings hold only its checksum, and no run folder ever holds its rows."""

import hashlib
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from lipfed_flwr.config.values import FRAME, is_frame
from lipfed_flwr.core.errors import InputError, file_trouble

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_in_use: dict[str, Any] = {}
"""Arrow's tables of the cells as the reader sees them, which is the same in every process."""


def takes_frames(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let `data` be a DataFrame. The function gets a name for it, which holds until it returns."""

    @wraps(function)
    def wrapper(*args: Arguments.args, **settings: Arguments.kwargs) -> Result:
        pandas, data = sys.modules.get("pandas"), settings.get("data")  # a refusal needs no pandas
        if not (pandas and isinstance(data, pandas.DataFrame)):
            return function(*args, **settings)
        import pyarrow as pa

        from lipfed_flwr.data.tables.reading.sheet import frame_cells

        if data.empty:
            raise InputError("The DataFrame has no rows of data.")
        names, columns = zip(*frame_cells(data, "The DataFrame"), strict=True)
        table = pa.table(list(columns), names=list(names))
        rows = pandas.util.hash_pandas_object(table.to_pandas(), index=False).to_numpy()
        checksum = hashlib.sha256(ascii(table.column_names).encode() + rows.tobytes())
        settings["data"] = name = FRAME + checksum.hexdigest()[:16]
        _in_use[name] = table
        try:
            return function(*args, **settings)
        finally:
            _in_use.pop(name, None)

    return wrapper


def table_named(name: str) -> Any:
    from pyarrow import feather

    if name in _in_use:
        return _in_use[name]
    if (file := _file(name, Path(tempfile.gettempdir()))).is_file():  # in a Ray worker
        return feather.read_table(file)
    raise InputError(
        "The data was a DataFrame, which is not stored. Pass the same one again in Python, as in "
        "lipfed_flwr.run(resume=FOLDER, data=frame), or likewise to compare."
    )


def save_for_workers(names: Iterable[Any], folder: Path) -> None:
    """Write the DataFrames among `names` to what will be the workers' own temporary folder."""
    from pyarrow import feather

    for name in set(filter(is_frame, names)):
        try:
            feather.write_feather(table_named(name), _file(name, folder))
        except OSError as error:
            raise InputError(f"Handing the DataFrame to Ray {file_trouble(error)}") from None


def _file(name: str, folder: Path) -> Path:
    return folder / f"{name.removeprefix(FRAME)}.feather"
