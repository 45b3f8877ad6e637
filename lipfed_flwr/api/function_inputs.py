"""Applying the model of a run on a dataset function to the items of another such function."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lipfed_flwr.api.serving import Serving
from lipfed_flwr.config.importing import name_of
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.datasets.function import new_items
from lipfed_flwr.data.datasets.items import named_keys
from lipfed_flwr.data.scores import ScoredRows
from lipfed_flwr.storage.trained_on import sketch

_BATCH_SIZE = 256


def function_name(given: Any, dataset: str) -> str:
    name = name_of(given)
    if not isinstance(name, str) or ":" not in name or Path(name).exists():
        raise InputError(
            f"The run's data came from {dataset}, and only that code knows how to prepare an input. "
            "Give a function that returns the new items in the same form, as package.module:function."
        )
    return name


def scored_items(
    models: Serving, function: str, settings: DataSettings, console: Console, labelled: bool
) -> tuple[ScoredRows, Indices]:
    """Return the items' names with the model's outputs, and their sketches."""
    task = models.task
    items, sites = new_items(
        function, task, settings, console, labelled, named_keys(models.settings)
    )
    parts = []
    for start in console.progress(range(0, len(sites), _BATCH_SIZE), "Predicting batches"):
        features = items.features[rows := slice(start, start + _BATCH_SIZE)]
        features = features / np.float32(255) if features.dtype == np.uint8 else features
        parts.append((*models.apply(features, sites[rows]), sketch(features, task)))
    scores, decisions, sketches = map(np.concatenate, zip(*parts, strict=True))
    predictions, names = np.array(task.labels, object)[decisions], [f"p({n})" for n in task.labels]
    found = sites, items.labels, items.attributes, items.ids
    return ScoredRows(*found, predictions, scores, names), sketches


def predict_items(models: Serving, given: Any, console: Console) -> pd.DataFrame:
    function = function_name(given, models.settings.dataset)
    rows, _ = scored_items(models, function, models.settings, console, labelled=False)
    models.warn(console)
    table = pd.DataFrame(rows.scores, columns=[*rows.score_names])
    table.insert(0, "prediction", rows.predictions)
    table.insert(0, "item", table.groupby(rows.sites).cumcount())
    if rows.sites[0]:
        table.insert(0, "site", rows.sites)
    return table
