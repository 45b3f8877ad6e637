"""A DataFrame as `data`. Settings hold only its checksum, and no run folder ever holds its rows."""

import hashlib
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from lipfed_flwr.config.values import FRAME, is_frame
from lipfed_flwr.core.errors import InputError, file_trouble

if TYPE_CHECKING:  # a refusal must not wait for pandas
    import pandas as pd

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_in_use: dict[str, "pd.DataFrame"] = {}


def takes_frames(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let `data` be a DataFrame. The function gets a name for it, which holds until it returns."""

    @wraps(function)
    def wrapper(*args: Arguments.args, **settings: Arguments.kwargs) -> Result:
        pandas, data = sys.modules.get("pandas"), settings.get("data")
        if not (pandas and isinstance(data, pandas.DataFrame)):
            return function(*args, **settings)
        frame = _as_text(data)
        checksum = hashlib.sha256(ascii(list(frame)).encode())
        checksum.update(pandas.util.hash_pandas_object(frame, index=False).to_numpy().tobytes())
        settings["data"] = name = FRAME + checksum.hexdigest()[:16]
        _in_use[name] = frame
        try:
            return function(*args, **settings)
        finally:
            _in_use.pop(name, None)

    return wrapper


def _as_text(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Return the cells as the reader sees them, which is the same in every process."""
    import pandas as pd

    from lipfed_flwr.data.tables.reading.sheet import frame_cells

    if frame.empty:
        raise InputError("The DataFrame has no rows of data.")
    cells = frame_cells(frame, "The DataFrame")
    texts = pd.DataFrame(dict(enumerate(texts for _, texts in cells)))
    return texts.set_axis([name for name, _ in cells], axis=1)


def frame_named(name: str) -> "pd.DataFrame":
    from pyarrow import feather

    if name in _in_use:
        return _in_use[name]
    if (file := _file(name, Path(tempfile.gettempdir()))).is_file():  # in a Ray worker
        table = feather.read_table(file)
        frame: pd.DataFrame = table.rename_columns(
            [str(n) for n in range(table.num_columns)]
        ).to_pandas()
        return frame.set_axis(table.column_names, axis=1)
    raise InputError(
        "The data was a DataFrame, which is not stored. Pass the same one again in Python, as in "
        "lipfed_flwr.run(resume=FOLDER, data=frame), or likewise to compare."
    )


def save_for_workers(names: Iterable[Any], folder: Path) -> None:
    """Write the DataFrames among `names` to what will be the workers' own temporary folder."""
    import pyarrow as pa
    from pyarrow import feather

    for name in set(filter(is_frame, names)):
        frame = frame_named(name)
        table = pa.table([pa.array(texts) for _, texts in frame.items()], names=list(frame))
        try:
            feather.write_feather(table, _file(name, folder))
        except OSError as error:
            raise InputError(f"Handing the DataFrame to Ray {file_trouble(error)}") from None


def _file(name: str, folder: Path) -> Path:
    return folder / f"{name.removeprefix(FRAME)}.feather"
