"""Whether a simulation's clients train together, and how many at once."""

import math
import time

import torch
from torch import nn

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.examples import Batch
from lipfed_flwr.methods.composition import only_weights, trains_on_features
from lipfed_flwr.server.stacking import balanced
from lipfed_flwr.training.device import choose_device, fresh_torch_state, make_repeatable
from lipfed_flwr.training.hooks import Turn
from lipfed_flwr.training.loop import train
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.prepared import DenseExamples
from lipfed_flwr.training.pretrained.frozen import head_with, task_of_head
from lipfed_flwr.training.stack import can_be_stacked, train_together
from lipfed_flwr.training.weights import get_weights

_MOST_CLIENTS, _MOST_BYTES = 128, 2**30
# A CPU takes a few times as long for these as PyTorch takes to start a step. More gain nothing.
_MOST_PRODUCTS = 2**24
_TIMED_STEPS = 4
_timed: dict[object, bool] = {}
"""A sweep's runs all get the same answer."""


@fresh_torch_state()
def choose_stacks(settings: Settings, task: Task, training_bytes: int) -> tuple[Settings, int]:
    """Return the settings, with the choice if it was timed, and the clients in a stack."""
    if settings.stack_clients is False or not _suits(settings):
        return settings, 1
    model = build_model(settings, task)
    if trains_on_features(settings):
        model = head_with(*get_weights(model.get_submodule("head")).values())
        task = task_of_head(task, model)
    if not can_be_stacked(model):
        return settings, 1
    device = choose_device("cpu" if settings.ray_address else settings.device)
    most = _MOST_BYTES // training_bytes
    if device.type == "cpu" and not settings.stack_clients:
        most = 1 if _has_convolutions(model) else _most_on_a_cpu(model, settings, task)
    size = balanced(len(task.clients), min(most, _MOST_CLIENTS))
    if size > 1 and settings.stack_clients is None and _has_convolutions(model):
        key = settings.model, settings.batch_size, settings.precision, task.input_shape, size
        if key not in _timed:
            _timed[key] = stacking_is_faster(settings, task, device, size)
        settings, size = settings.changed(stack_clients=_timed[key]), size if _timed[key] else 1
    return settings, size


def _suits(settings: Settings) -> bool:
    changes_batches = settings.augment or settings.noise_fresh
    return only_weights(settings) and not (changes_batches or settings.dp_model_epsilon)


def _has_convolutions(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv2d) for layer in model.modules())


def _most_on_a_cpu(model: nn.Module, settings: Settings, task: Task) -> int:
    """Gathering a feature takes about as long as 16 products."""
    a_row = sum(each.numel() for each in model.parameters()) + 16 * math.prod(task.input_shape)
    return _MOST_PRODUCTS // (settings.batch_size * a_row)


def stacking_is_faster(settings: Settings, task: Task, device: torch.device, size: int) -> bool:
    """Time a few steps on made-up rows each way, after as many to warm up."""
    make_repeatable(settings.threads, device)
    labels = torch.zeros(settings.batch_size, dtype=torch.int64)
    whole = Batch(torch.rand(len(labels), *task.input_shape), labels, labels)
    examples, model = DenseExamples.of(whole).on(device), build_model(settings, task).to(device)
    turns = [Turn(settings, task, client, 1, model, examples) for client in range(size)]
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        train_together(turns, [[] for _ in turns], [_TIMED_STEPS] * size)
        middle = time.perf_counter()
        float(train(turns[0], [], _TIMED_STEPS * size))  # reading the loss waits for the device
        seconds = [middle - start, time.perf_counter() - middle]
    return seconds[0] < seconds[1]
