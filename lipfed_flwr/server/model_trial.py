"""Trying a run's PyTorch model, before anything trains."""

import torch
from torch import nn

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Weights
from lipfed_flwr.methods.composition import trains_on_features
from lipfed_flwr.training.device import fresh_torch_state
from lipfed_flwr.training.frozen import frozen_names
from lipfed_flwr.training.gpus import training_bytes
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.own_models import are_probabilities, trial_features
from lipfed_flwr.training.pretrained.frozen import HEAD, head_with
from lipfed_flwr.training.private import steps
from lipfed_flwr.training.weights import get_weights, trainable_names

_CHANGE_PIXELS = ("augment", "noise_clip", "blur_std", "contrast", "resolution")


def as_trained(settings: Settings, task: Task, first: Weights) -> nn.Module:
    """Return the model in the form that methods get it."""
    if trains_on_features(settings):
        return head_with(*(first[name] for name in HEAD))
    return build_model(settings, task)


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
