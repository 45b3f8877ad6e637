"""Trying a run's PyTorch model, before anything trains: whether it works, and can be stacked."""

import math
import time
from dataclasses import replace

import torch
from torch import nn

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Weights
from lipfed_flwr.data.examples import Batch
from lipfed_flwr.methods.composition import only_weights, trains_on_features
from lipfed_flwr.training.backbone import HEAD, head_with, task_of_head
from lipfed_flwr.training.device import (
    choose_device,
    fresh_torch_state,
    make_repeatable,
    training_bytes,
)
from lipfed_flwr.training.frozen import frozen_names
from lipfed_flwr.training.hooks import Turn
from lipfed_flwr.training.loop import Loop
from lipfed_flwr.training.models import are_probabilities, build_model, trial_features
from lipfed_flwr.training.prepared import DenseExamples
from lipfed_flwr.training.private import steps
from lipfed_flwr.training.stack import can_be_stacked, train_together
from lipfed_flwr.training.weights import get_weights, trainable_names

_CHANGE_PIXELS = ("augment", "noise_clip", "blur_std", "contrast", "resolution")
_MOST_CLIENTS, _MOST_BYTES = 128, 2**30
# A CPU takes a few times as long for these as PyTorch takes to start a step. More gain nothing.
_MOST_PRODUCTS = 2**24
_TIMED_STEPS = 4
_timed: dict[object, bool] = {}
"""A sweep's runs all get the same answer."""


def as_trained(settings: Settings, task: Task, first: Weights) -> tuple[nn.Module, Task]:
    """Return the model and the task in the form that methods get them."""
    if not trains_on_features(settings):
        return build_model(settings, task), task
    head = head_with(*(first[name] for name in HEAD))
    return head, task_of_head(task, head)


@fresh_torch_state()
def check_model(settings: Settings, task: Task) -> tuple[int, list[str]]:
    """Try the model on a batch. Return the memory that training it takes, and what is frozen."""
    batch_size = min(settings.batch_size, 2)
    wanted = (batch_size, len(task.labels))
    _check_takes_inputs(settings, task)
    try:
        model = build_model(settings, task)
        if not isinstance(model, nn.Module) or not trainable_names(model):
            raise TypeError("it gave no torch.nn.Module with trainable parameters")
        get_weights(model)
        features = trial_features(task, batch_size)
        logits = model(features)
        if not isinstance(logits, torch.Tensor):
            raise TypeError(
                f"its output is a {type(logits).__name__}, not a tensor. Wrap it in a module whose "
                "forward returns only the logits"
            )
        if logits.shape != wanted:
            raise ValueError(f"its output has the shape {tuple(logits.shape)}, not {wanted}")
        if are_probabilities(logits):
            raise InputError(
                f"The model '{settings.model}' returns probabilities, but the loss and the predicted "
                "risks need logits. Remove its last softmax or sigmoid."
            )
        if settings.dp_model_epsilon:
            steps.check_model(model, settings.model, task.input_shape)
        if settings.is_private:
            _check_keeps_examples_apart(model, task)
        needed = training_bytes(model, features, settings.batch_size)
        return needed, frozen_names(model, features if task.inputs else torch.rand_like(features))
    except InputError:
        raise
    except Exception as error:  # a user's model can raise anything
        types = ", ".join(f"{each.key or 'a tensor'} of {each.type}" for each in task.inputs)
        hint = f" It gets {types}, as the dataset function gives it: convert that where needed."
        raise InputError(
            f"The model '{settings.model}' does not work here: {str(error).rstrip('.')}. It is "
            f"called as function({task.shape_for_model}, {len(task.labels)}), and must return a module "
            f"that gives one logit per label.{hint if types else ''}"
        ) from error


def _check_takes_inputs(settings: Settings, task: Task) -> None:
    """Built-in models get whole numbers as floats, so noise can be added to theirs."""
    is_built_in = settings.model in catalog.MODELS or settings.model.startswith(catalog.TIMM)
    if is_built_in and task.is_dict:
        raise InputError(
            f"The items' input is a dict of {listing(task.shape_for_model)}, and the model "
            f"'{settings.model}' takes one tensor. Keep one of these keys, or set model to your own."
        )
    if is_built_in or all(each.type == "float32" for each in task.inputs):
        return
    changes = {
        "noise-std": any(settings.noise_std or ()),
        "the method levelup": "levelup" in settings.method.split("+"),
    }
    changes |= {spelled(name): bool(getattr(settings, name)) for name in _CHANGE_PIXELS}
    if used := [name for name, is_on in changes.items() if is_on]:
        raise InputError(
            f"Leave out {used[0]}: it changes the input, which has whole numbers such as token ids. "
            "If these are measurements, let the dataset function give them as floats."
        )


@torch.no_grad()
def _check_keeps_examples_apart(model: nn.Module, task: Task) -> None:
    one = torch.rand(4, *task.input_shape, generator=torch.Generator().manual_seed(0))
    other = torch.cat([one[:1], 3 - 5 * one[1:]])
    if task.inputs:  # whole numbers must stay within any vocabulary
        one, other = trial_features(task, 4), torch.cat([trial_features(task, 1), one[1:].round()])
    is_apart = torch.allclose(model.eval()(one)[0], model(other)[0], atol=1e-5)
    model.train()
    if not is_apart:
        raise InputError(
            "With privacy on, a model in eval mode must give each example logits that follow from "
            "that example alone, and this one does not. Let BatchNorm track running statistics."
        )


@fresh_torch_state()
def choose_stacks(settings: Settings, task: Task, training_bytes: int) -> tuple[Settings, int]:
    """Return the settings, with the choice if it was timed, and the clients in a stack."""
    changes_steps = settings.augment or settings.noise_fresh or settings.dp_model_epsilon
    if settings.stack_clients is False or changes_steps or not only_weights(settings):
        return settings, 1
    model = build_model(settings, task)
    if trains_on_features(settings):
        model, task = as_trained(settings, task, get_weights(model))
    if not can_be_stacked(model):
        return settings, 1
    device = choose_device("cpu" if settings.ray_address else settings.device)
    has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in model.modules())
    most = _MOST_BYTES // training_bytes
    if device.type == "cpu" and not settings.stack_clients:
        most = 1 if has_convolutions else _most_on_a_cpu(model, settings, task)
    stacks = math.ceil(len(task.clients) / max(min(most, _MOST_CLIENTS), 1))
    size = math.ceil(len(task.clients) / stacks)  # so that they are about equal
    if size > 1 and settings.stack_clients is None and has_convolutions:
        key = settings.model, settings.batch_size, settings.precision, task.input_shape, size
        if key not in _timed:
            _timed[key] = stacking_is_faster(settings, task, device, size)
        settings, size = settings.changed(stack_clients=_timed[key]), size if _timed[key] else 1
    return settings, size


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
    alone = Turn(settings, task, 0, 1, model, examples, planned_steps=_TIMED_STEPS * size)
    turns = [replace(alone, client=k, planned_steps=_TIMED_STEPS) for k in range(size)]
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        train_together(turns, [[] for _ in turns])
        middle = time.perf_counter()
        float(Loop(alone).take_steps())  # reading the loss waits for the device
        seconds = [middle - start, time.perf_counter() - middle]
    return seconds[0] < seconds[1]
