"""Whether the user's data is a table, images or audio, where `dataset` does not say."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.formats import dataset_of_file, files_below, is_table, refuse_unread


def implied_dataset(given: Mapping[str, Any]) -> dict[str, str]:
    """Return `dataset`, if it is not given and follows from the others. All of `given` are set."""
    data, usual = given.get("data"), "table" if "label" in given else "images"
    if "dataset" in given or not given.keys() & {"data", "label", "path_column", "text_column"}:
        return {}
    if "path_column" in given:
        return {"dataset": "images"}
    if "text_column" in given or is_frame(data) or not isinstance(data, str | os.PathLike):
        return {"dataset": "table"}
    if not (path := Path(os.path.expanduser(data))).exists():
        return {"dataset": "table" if is_table(path) else usual}
    if path.is_dir() and not is_table(path):
        return {"dataset": _dataset_in(path) or usual}
    refuse_unread([path])
    return {"dataset": dataset_of_file(path) or "table"}


def _dataset_in(folder: Path) -> str | None:
    entries = visible_entries(folder)
    tables = [path for path in entries if is_table(path)]
    below = (f for path in entries if path.is_dir() for f in files_below(path))
    if not (file := next(filter(dataset_of_file, below), None)):
        return "table" if tables else None
    kind = dataset_of_file(file)
    if table := next((path for path in tables if path.suffix.lower() != ".txt"), None):
        raise InputError(
            f"{folder} holds both tables, such as {table.name}, and folders of {kind}, such as "
            f"{file.relative_to(folder).parts[0]}. Set dataset to table or {kind}. If the table "
            "lists the files, give it as data, and set path-column."
        )
    return kind
