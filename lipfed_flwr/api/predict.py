"""Applying a run's model to new rows or images, with the run's own preprocessing."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lipfed_flwr.api.models import Models
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.schema import Schema
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.images.decoding import read_image, with_channels
from lipfed_flwr.data.images.files import find_images
from lipfed_flwr.data.left_out import LeftOut
from lipfed_flwr.data.tables.encoding import encode, note_unknown_values
from lipfed_flwr.data.tables.reading.sheet import Sheet, read_sheet, sheet_from_frame

Input = str | os.PathLike[str] | pd.DataFrame
_BATCH_SIZE = 128


def predict(
    models: Models,
    task: Task,
    settings: Settings,
    source: Input,
    console: Console,
) -> pd.DataFrame:
    """Return a row for each input: where it came from, the prediction, and each label's probability."""
    if not isinstance(source, pd.DataFrame):
        source = Path(source).expanduser()
        if not source.exists():
            raise InputError(f"{source.absolute()} does not exist. Check the path.")
    left_out = LeftOut()
    if task.table:
        sheet = _sheet(source, task.table, settings, left_out)
        places, batches = _rows(sheet, task.table, left_out)
        sites = models.sites_in_table(sheet, source, settings.client_column)
        parts = models.apply(batches, lambda rows: sites[rows])
    else:
        places, batches = _images(source, task, left_out)
        parts = models.apply(
            batches, lambda rows: models.sites_of_images(places["file"][rows], source)
        )
    if not parts:
        raise InputError(f"{source} holds no image that can be read. This model takes images.")
    left_out.warn(console)
    models.warn(console)

    probabilities, decisions = (np.concatenate(each) for each in zip(*parts, strict=True))
    columns = {f"p({label})": probabilities[:, index] for index, label in enumerate(task.labels)}
    predictions = np.array(task.labels, dtype=object)[decisions]
    index = source.index if isinstance(source, pd.DataFrame) else None
    return pd.DataFrame(places | {"prediction": predictions} | columns, index=index)


Places = dict[str, list[Any]]


def _sheet(
    source: Path | pd.DataFrame, schema: Schema, settings: Settings, left_out: LeftOut
) -> Sheet:
    if isinstance(source, pd.DataFrame):
        return sheet_from_frame(source, "The DataFrame", settings)
    if source.is_dir():
        raise InputError(f"{source} is a folder. This model takes one table file at a time.")
    return read_sheet(source, settings, list(schema.columns), left_out)


def _rows(sheet: Sheet, schema: Schema, left_out: LeftOut) -> tuple[Places, Iterator[Tensor]]:
    rows = np.arange(len(sheet.lines))
    encoded = encode(sheet, rows, schema)
    note_unknown_values(sheet, rows, schema, left_out)
    batches = (encoded.features(rows[at : at + _BATCH_SIZE]) for at in rows[::_BATCH_SIZE])
    return {"row": sheet.lines.tolist()}, batches


def _images(
    source: Path | pd.DataFrame, task: Task, left_out: LeftOut
) -> tuple[Places, Iterator[Tensor]]:
    """The list of places fills as the batches are read."""
    if isinstance(source, pd.DataFrame):
        raise InputError("This model takes images. Pass an image file, or a folder of them.")
    files = find_images(source, left_out) if source.is_dir() else [source]
    channels, size, _ = task.input_shape
    readable: list[object] = []

    def batches() -> Iterator[Tensor]:
        for start in range(0, len(files), _BATCH_SIZE):
            images = []
            for file in files[start : start + _BATCH_SIZE]:
                if (pixels := read_image(file, size)) is None:
                    left_out.add("broken images", file)
                else:
                    images.append(with_channels(pixels, channels))
                    readable.append(str(file))
            if images:
                yield torch.from_numpy(np.stack(images)) / 255

    return {"file": readable}, batches()
