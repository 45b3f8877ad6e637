"""The model that a run starts from: a random one, a pretrained one, or that of an earlier run."""

from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from lipfed_flwr.config import catalog
from lipfed_flwr.config.resolve import core_settings
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.problems import Problem, confirmed
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices, Weights
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.data.names import key_of
from lipfed_flwr.methods.exact.sums import empty_model
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.checkpoints import Checkpoints, ClientState, Progress
from lipfed_flwr.storage.stored_run import StoredRun
from lipfed_flwr.storage.trained_on import TrainedOn, sketch
from lipfed_flwr.training.weights import get_weights

_MAY_FLATTER = "start-from-may-flatter"


def first_model(settings: Settings, task: Task) -> Weights:
    """Return the whole state dict. A run that has begun no longer looks at where it came from."""
    if task.table and catalog.is_exact(settings.method):
        return empty_model(task.table)
    from lipfed_flwr.training.models import build_model  # these import PyTorch
    from lipfed_flwr.training.pretrained import Pretrained

    if _is_loaded(settings) and (kept := Checkpoints(settings.folder).first_model()):
        return kept
    random = get_weights(model := build_model(settings, task))
    if not settings.start_from:
        loaded = model.loaded_backbone(settings) if isinstance(model, Pretrained) else {}
        return random | {f"backbone.{name}": array for name, array in loaded.items()}
    earlier = check_can_start_from(settings, task)
    with folder.reading(earlier.path / folder.MODEL) as file:
        stored = load_file(file)
    if _layout(stored) != _layout(random):
        raise InputError(
            f"The model in {earlier.path} has other layers than '{settings.model}' has now. Restore "
            "the model's code, or leave out start-from."
        )
    return {name: stored[name] for name in random}


def stored_first_model(
    settings: Settings, task: Task, frozen: list[str], start: Progress | None
) -> tuple[Weights, Weights]:
    """Return the first model, and its frozen part. What a checkpoint holds goes on being sent."""
    checkpoints = Checkpoints(settings.folder)
    if start and frozen - start.model.keys():
        first = checkpoints.first_model() or {}
        frozen = [name for name in first if name not in start.model]
    else:
        first, frozen = first_model(settings, task), [] if start else frozen
    if frozen or (_is_loaded(settings) and not start):
        checkpoints.save_first_model(first, frozen)
    return first, {name: first[name] for name in frozen}


def _is_loaded(settings: Settings) -> bool:
    """Tell whether the first model comes from a file, so that the run must keep a copy."""
    return bool(settings.start_from) or catalog.is_pretrained(settings.model)


def _layout(model: Weights) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in model.items()}


def check_can_start_from(settings: Settings, task: Task) -> StoredRun:
    earlier = _earlier_run(settings)
    trained = set(map(key_of, earlier.task.clients))
    unseen = task.clients if task.turns else task.held_out
    confirmed((Problem("started-on", s) for s in unseen if key_of(s) in trained), settings.accepted)
    _check_same_split(earlier, settings, task)
    _check_fits(earlier, settings, task)
    return earlier


def check_rows_are_new(settings: Settings, task: Task, data: FederatedData) -> list[Problem]:
    """Find the sites whose scored rows the earlier run trained on, as in a file that has grown."""
    earlier = check_can_start_from(settings, task)
    record = TrainedOn.read(earlier.path, len(earlier.task.clients))
    if settings.is_private or not (record.by_client and settings.is_tested):
        return []
    scored = [data.examples(task, k, "evaluate") for k in range(len(task.clients))]
    rows = [sketch(e.features(at, None), task) for e in scored for at in _batches(len(e))]
    ends = np.cumsum([*map(len, scored)])
    parts = np.split(np.arange(ends[-1]), ends[:-1])
    labels = np.concatenate([e.labels for e in scored])
    are_old = record.old_parts(np.concatenate(rows), labels, parts)
    found = (Problem("started-on", site) for site in compress(task.clients, are_old))
    return confirmed(found, settings.accepted)


def _batches(rows: int) -> list[Indices]:
    return np.split(np.arange(rows), range(256, rows, 256))


def warn_if_rows_were_seen(settings: Settings, task: Task, console: Console) -> None:
    """Call this once the clients have stored the checksums of their data."""
    if not (settings.is_tested or settings.hold_out_sites):
        return
    earlier = _earlier_run(settings)
    has_own_test_set = (
        settings.dataset == earlier.settings["dataset"]
        and settings.evaluate_on == "test"
        and not _draws_test_rows(settings, task)
        and catalog.DATASETS[settings.dataset].is_public
    )
    scored = _scored_rows(settings.folder, task)
    scores_the_same = all(scored) and scored == _scored_rows(earlier.path, earlier.task)
    was_in_doubt = any(each["code"] == _MAY_FLATTER for each in earlier.summary["problems"])
    if was_in_doubt or not (has_own_test_set or scores_the_same):
        console.warn(Problem(_MAY_FLATTER, facts={"side": settings.evaluate_on}))


def _earlier_run(settings: Settings) -> StoredRun:
    path = Path(str(settings.start_from))
    if folder.stored_task(path) is None:
        raise InputError(f"start-from is {path}, which holds no run. Name one run's folder.")
    earlier = StoredRun(path)
    if earlier.status != "completed":
        raise InputError(f"The run in {path} (start-from) has not completed. Resume it first.")
    if not earlier.summary.get("has_global_model", True):
        raise InputError(f"The run in {path} has no global model. Set start-from to another.")
    return earlier


def _check_fits(earlier: StoredRun, settings: Settings, task: Task) -> None:
    was, start = earlier.task, f"The run in {earlier.path} (start-from)"
    if (model := earlier.settings["model"]) != settings.model:
        raise InputError(f"{start} has another model. Set model to {model}.")
    if was.labels != task.labels:
        raise InputError(
            f"{start} has the labels {listing(was.labels)}, and this one has {listing(task.labels)}. "
            "They must be the same, in the same order."
        )
    if _columns(was) != _columns(task):
        advice = f"Set schema-file to {earlier.path / folder.SCHEMA}, and keep all its columns."
        raise InputError(
            f"{start} makes its features in another way. "
            + (advice if was.table and task.table else "Leave out start-from.")
        )
    if was.input_shape != task.input_shape:
        raise InputError(
            f"{start} has images of the shape {was.input_shape}, and this one of {task.input_shape}. "
            "Both need the same image-size, and both must be grey or both in colour."
        )
    if was.pixel_range and was.pixel_range != task.pixel_range:
        low, high = was.pixel_range
        raise InputError(f"{start} has another scale. Set pixel-range to {low:.15g},{high:.15g}.")


def _check_same_split(earlier: StoredRun, settings: Settings, task: Task) -> None:
    """Refuse to score rows of the same data that the earlier run is sure to have trained on."""
    before = core_settings(earlier.settings)
    is_public = catalog.DATASETS[settings.dataset].is_public
    if not settings.is_tested or (before.dataset, before.data) != (settings.dataset, settings.data):
        return
    if not (settings.data or is_public):  # a deployment, whose server cannot tell
        return
    was, now = _draw(before), _draw(settings)
    if settings.evaluate_on == "validation":
        was["evaluate-on"], now["evaluate-on"] = before.evaluate_on, settings.evaluate_on
    elif before.test_fraction and not (
        _draws_test_rows(before, earlier.task) and _draws_test_rows(settings, task)
    ):
        return
    if name := next((name for name in was if was[name] != now[name]), None):
        raise InputError(
            f"The run in {earlier.path} (start-from) split the same data in another way, so its model "
            f"has trained on rows that this run would score. Set {name} as it was there: "
            f"{'unset' if was[name] is None else was[name]}."
        )


def _draws_test_rows(settings: Settings, task: Task) -> bool:
    is_given = settings.split_column or settings.test_after or task.has_split_folders
    return "test_fraction" in catalog.DATASETS[settings.dataset].takes and not is_given


def _draw(settings: Settings) -> dict[str, Any]:
    """Return what decides a random split. With privacy on, no seed moves that of real sites."""
    table = settings.as_table()
    is_hashed = settings.is_private and "folds" in catalog.DATASETS[settings.dataset].takes
    own = {"privacy": "on" if is_hashed else "off", "split-seed": is_hashed or settings.split_by}
    return own | {name: table[name] for name in ("id-column", "test-fraction", "folds", "fold")}


def _scored_rows(run: Path, task: Task) -> list[str]:
    """Return each simulated client's checksum of the rows that it scores, or "" if there is none."""
    states = (ClientState(run / folder.CLIENT_STATE / str(k)) for k in range(len(task.clients)))
    return [(state.fingerprint or "").rpartition(" ")[2] for state in states]


def _columns(task: Task) -> list[Any] | None:
    return list(task.table.columns.items()) if task.table else None
