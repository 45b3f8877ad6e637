"""Applying a model to new rows or files, with its run's preprocessing. An export carries this too."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lipfed_flwr.api.serving import Serving
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import TABLE_FILE
from lipfed_flwr.core.formats import CLIPS, media_of
from lipfed_flwr.core.problems import Problems, confirmed
from lipfed_flwr.core.schema import Schema
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.clips import MAX_SECONDS, read_clip
from lipfed_flwr.data.images.pictures import find_images, read_image, with_channels
from lipfed_flwr.data.images.scale import compare_new_images
from lipfed_flwr.data.images.sources import listed_files
from lipfed_flwr.data.names import Names, tidy
from lipfed_flwr.data.tables.encoding import encode
from lipfed_flwr.data.tables.finding import Given, Source, as_source, is_folder, read_table
from lipfed_flwr.data.tables.new_data import check_new_rows
from lipfed_flwr.data.tables.reading.sheet import Sheet
from lipfed_flwr.data.tables.text_column import rows_with_text, texts_in
from lipfed_flwr.data.text.examples import Texts

_IMAGES_IN_A_BATCH, _TEXTS_IN_A_BATCH, _FEATURES_IN_A_BATCH = 128, 128, 2**20

Batches = Iterator[tuple[Indices, NDArray[np.float32]]]
"""The numbers of some inputs, and their features."""


def predict(
    models: Serving,
    task: Task,
    settings: TableSettings,
    given: Given,
    console: Console,
    keep: Sequence[str] = (),
) -> pd.DataFrame:
    """Return a row for each input: where it came from, the prediction, and each label's probability."""
    source, problems = as_source(given), Problems()
    sheet = _sheet(source, task, settings, keep, problems)
    kept = _kept(sheet, source, keep, task)
    table = outputs_for(models, sheet, source, settings.accepted, problems, console)
    for place, (name, values) in enumerate(kept.items(), start=1):
        table.insert(place, name, values[table.index])
    problems.tell(console.warn)
    models.warn(console)
    return table.set_axis(source.index[table.index]) if isinstance(source, pd.DataFrame) else table


def outputs_for(
    models: Serving,
    sheet: Sheet | None,
    source: Source,
    accept: list[str],
    problems: Problems,
    console: Console,
    each_batch: Callable[[Indices, NDArray[np.float32]], None] = lambda at, features: None,
) -> pd.DataFrame:
    """Apply the models to a sheet's rows, or else to the images at `source`. The index is the row."""
    task, path = models.task, source if isinstance(source, Path) else Path()
    if sheet:
        sheet.respell(task.table.spellings if task.table else {})
        rows, sites = np.arange(len(sheet.lines)), models.sites_in_table(sheet, source)
    media = media_of(models.settings)
    if sheet and task.text:
        rows = rows_with_text(sheet, rows)
        places, sites = {"row": sheet.lines[rows]}, sites[rows]
        batches = _text_batches(texts_in(sheet, rows), models, console)
    elif sheet and task.table:
        places = {"row": sheet.lines}
        by_site = {str(k): rows[at] for k, at in pd.Series(rows).groupby(sites).indices.items()}
        console.warn(*confirmed(check_new_rows(sheet, by_site, task), accept))
        batches = _row_batches(sheet, sites, task.table, console)
    else:
        if sheet:
            files, rows = listed_files(sheet, rows, path.parent, sheet.settings, problems)
            sites = sites[rows]
        else:
            files = find_images(path, problems, media) if path.is_dir() else [path]
            rows, sites = (
                np.arange(len(files)),
                np.array(models.sites_of_images(files, path), object),
            )
        places = {"file": np.array([*map(str, files)], dtype=object)}
        if media is CLIPS:
            batches = _clip_batches(files, problems, console)
        else:
            batches = _image_batches(files, task, accept, problems, console)

    probabilities, decisions = np.empty((len(rows), len(task.labels))), np.full(len(rows), -1)
    for at, features in batches:
        each_batch(at, features)
        probabilities[at], decisions[at] = models.apply(features, sites[at])
    if (decisions < 0).all():
        item = "text" if task.text else media.item
        raise InputError(
            f"{sheet.source if sheet else source} holds no {item} that can be read. This model takes "
            f"{item}s."
        )
    columns = {f"p({label})": probabilities[:, index] for index, label in enumerate(task.labels)}
    predictions = np.array(task.labels, dtype=object)[decisions]
    table = pd.DataFrame(places | {"prediction": predictions} | columns, index=rows)
    return table[decisions >= 0] if sheet else table[decisions >= 0].reset_index(drop=True)


def _sheet(
    source: Source, task: Task, settings: TableSettings, keep: Sequence[str], problems: Problems
) -> Sheet | None:
    """Return the input as a table of features or of file names, or None if it is images."""
    if not task.table and isinstance(source, Path) and not TABLE_FILE.fullmatch(source.name):
        return None
    if not (task.table or settings.path_column):
        raise InputError(
            f"This model takes {media_of(settings).item}s. Pass one or a folder of them, or set "
            "path-column to this table's column of file names."
        )
    if is_folder(source):
        raise InputError(f"{source} is a folder. This model takes one table file at a time.")
    needed = task.table.used_columns if task.table else [settings.path_column]
    return read_table(source, settings, [*needed, settings.text_column, *keep], problems)


def _kept(sheet: Sheet | None, source: Source, keep: Sequence[str], task: Task) -> dict[str, Any]:
    """Return the columns to pass on: a DataFrame's own values, or a file's cells as typed."""
    taken = {"row" if task.table else "file", "prediction", *(f"p({n})" for n in task.labels)}
    kept: dict[str, Any] = {}
    for name in keep:
        if sheet is None:
            raise InputError(
                "keep passes on a table's columns, and a folder has none. Leave it out."
            )
        column = sheet.column(name, "keep")
        title = f"input {column.name}" if column.name in taken else column.name
        names = [tidy(str(n)) for n in source.columns] if isinstance(source, pd.DataFrame) else []
        if isinstance(source, pd.DataFrame) and column.name in names:
            kept[title] = source.iloc[:, names.index(column.name)].array
        else:  # the reader marks the numbers of workbooks and Parquet files with e0
            texts = column.texts.str.replace(r"^(-?\d+\.\d+)e0$", r"\1", regex=True)
            kept[title] = texts.to_numpy(object)[column.codes]
    return kept


def _row_batches(sheet: Sheet, sites: Names, schema: Schema, console: Console) -> Batches:
    """A site's rows go together, so that few batches need several models."""
    rows = np.arange(len(sheet.lines))
    encoded = encode(sheet, rows, schema)
    rows, size = (
        np.argsort(pd.factorize(sites)[0], kind="stable"),
        _FEATURES_IN_A_BATCH // schema.width,
    )
    for start in console.progress(range(0, len(rows), size), "Predicting batches of rows"):
        yield (at := rows[start : start + size]), encoded.features(at)


def _text_batches(texts: list[str], models: Serving, console: Console) -> Batches:
    encoded, size = Texts(texts, models.task, models.settings, are_cached=False), _TEXTS_IN_A_BATCH
    for start in console.progress(range(0, len(texts), size), "Predicting batches of texts"):
        yield (at := np.arange(start, min(start + size, len(texts)))), encoded.features(at)


def _clip_batches(files: list[Path], problems: Problems, console: Console) -> Batches:
    for at, file in enumerate(console.progress(files, "Predicting clips")):
        if not (clip := read_clip(file)):
            problems.add("broken-clip", file)
            continue
        pixels, _, is_cut = clip
        if is_cut:
            problems.add("long-clip", file, most=str(MAX_SECONDS))
        yield np.array([at]), pixels[None].astype(np.float32) / np.float32(255)


def _image_batches(
    files: list[Path], task: Task, accept: list[str], problems: Problems, console: Console
) -> Batches:
    (channels, size, _), ranges = task.input_shape, []
    left = enumerate(console.progress(files, "Predicting images"))
    while part := list(islice(left, _IMAGES_IN_A_BATCH)):
        images = {}
        for at, file in part:
            if picture := read_image(file, size, task.pixel_range):
                images[at] = with_channels(picture.pixels, channels)
                ranges.append(picture.values)
            else:
                problems.add("broken-image", file)
        if images:
            yield (
                np.array([*images]),
                np.stack([*images.values()]).astype(np.float32) / np.float32(255),
            )
    console.warn(*confirmed(compare_new_images(ranges, task.pixel_range), accept))
