"""The model that a run starts from: a random one, a pretrained one, or that of an earlier run."""

from typing import Any

from safetensors.numpy import load_file

from lipfed_flwr.config import catalog
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Weights
from lipfed_flwr.methods.exact.sums import empty_model
from lipfed_flwr.server.start_from import check_can_start_from
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.checkpoints import Checkpoints
from lipfed_flwr.training.weights import get_weights


def is_loaded(settings: Settings) -> bool:
    """Tell whether the first model comes from a file, so that the run must keep a copy."""
    return bool(settings.start_from) or catalog.is_pretrained(settings.model)


def first_model(settings: Settings, task: Task) -> Weights:
    """Return the whole state dict. A run that has begun no longer looks at where it came from."""
    if task.table and catalog.is_exact(settings.method):
        return empty_model(task.table)
    from lipfed_flwr.training.models import build_model  # these import PyTorch
    from lipfed_flwr.training.pretrained.network import Pretrained

    if is_loaded(settings) and (kept := Checkpoints(settings.folder).first_model()):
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


def _layout(model: Weights) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in model.items()}
