"""Trying a run's PyTorch model, before anything trains."""

import torch
from torch import nn

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Weights
from lipfed_flwr.training.device import fresh_torch_state
from lipfed_flwr.training.frozen import frozen_names
from lipfed_flwr.training.gpus import training_bytes
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.own_models import are_probabilities
from lipfed_flwr.training.pretrained.frozen import HEAD, Backbone, HeadOnly
from lipfed_flwr.training.private import steps
from lipfed_flwr.training.weights import get_weights, trainable_names


def as_trained(settings: Settings, task: Task, first: Weights) -> nn.Module:
    """Return the model in the form that methods get it."""
    if not settings.freeze_backbone:
        return build_model(settings, task)
    backbone = Backbone(first, settings, task.input_shape, torch.device("cpu"))
    return HeadOnly(backbone, *(first[name] for name in HEAD))


@fresh_torch_state()
def check_model(settings: Settings, task: Task) -> tuple[int, list[str]]:
    """Try the model on a batch. Return the memory that training it takes, and what is frozen."""
    batch_size = min(settings.batch_size, 2)
    wanted = (batch_size, len(task.labels))
    try:
        model = build_model(settings, task)
        if not isinstance(model, nn.Module) or not trainable_names(model):
            raise TypeError("it gave no torch.nn.Module with trainable parameters")
        get_weights(model)
        features = torch.zeros(batch_size, *task.input_shape)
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
        if settings.dp_model_epsilon and not settings.freeze_backbone:
            steps.check_model(model, settings.model, task.input_shape)
        if settings.is_private:
            _check_keeps_examples_apart(model, task)
        needed = training_bytes(model, features, settings.batch_size)
        if settings.freeze_backbone:
            return needed, [name for name in model.state_dict() if name not in HEAD]
        return needed, frozen_names(model, torch.rand_like(features))
    except InputError:
        raise
    except Exception as error:  # a user's model can raise anything
        raise InputError(
            f"The model '{settings.model}' does not work here: {str(error).rstrip('.')}. It is "
            f"called as function({task.input_shape}, {len(task.labels)}), and must return a module "
            "that gives one logit per label."
        ) from error


@torch.no_grad()
def _check_keeps_examples_apart(model: nn.Module, task: Task) -> None:
    one = torch.rand(4, *task.input_shape, generator=torch.Generator().manual_seed(0))
    other = torch.cat([one[:1], 3 - 5 * one[1:]])
    is_apart = torch.allclose(model.eval()(one)[0], model(other)[0], atol=1e-5)
    model.train()
    if not is_apart:
        raise InputError(
            "With privacy on, a model in eval mode must give each example logits that follow from "
            "that example alone, and this one does not. Let BatchNorm track running statistics."
        )
