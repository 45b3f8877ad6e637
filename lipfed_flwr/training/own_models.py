"""Making a user's model fit the training loop, without changing the names of its weights."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lipfed_flwr.core.task import Input, Task
from lipfed_flwr.training.evaluation import in_mode

_RESHAPING = ("Cat", "View", "Reshape", "Squeeze", "Unsqueeze")


@torch.no_grad()
def make_usable(model: nn.Module, task: Task) -> None:
    """Shape the input and the output, give lazy layers their weights, and keep masks at home."""
    takes_hooks, features = not isinstance(model, torch.jit.ScriptModule), trial_features(task, 2)
    if takes_hooks and task.inputs:
        as_given = partial(
            _as_given, task.inputs, task.is_dict and _takes_keywords(model, task.inputs)
        )
        model.register_forward_pre_hook(as_given, with_kwargs=True)
    if any(map(is_lazy, chain(model.parameters(), model.buffers()))):
        with in_mode(model, training=False):
            model(features)

    # Averaging would turn an attention mask's -inf into NaN, so such a buffer is not sent.
    if infinite := [name for name, buffer in model.named_buffers() if buffer.isinf().any()]:
        used = deepcopy(model).train()
        used(features)
        for name in infinite:
            if torch.equal(buffer := model.get_buffer(name), used.get_buffer(name)):
                owner, _, own_name = name.rpartition(".")
                model.get_submodule(owner).register_buffer(own_name, buffer, persistent=False)

    if takes_hooks:
        model.register_forward_hook(partial(_as_logits, len(task.labels)), with_kwargs=True)


def trial_features(task: Task, rows: int) -> Tensor:
    """Made-up features. A 1 is a token of any vocabulary, and a mask that hides nothing."""
    return torch.full((rows, *task.input_shape), float(bool(task.inputs)))


def _takes_keywords(model: nn.Module, inputs: list[Input]) -> bool:
    with suppress(TypeError):
        return bool(inspect.signature(model.forward).bind(**{str(each.key): 0 for each in inputs}))
    return False


def _as_given(inputs: list[Input], by_keywords: bool, _: nn.Module, args: Any, named: Any) -> Any:
    """Features are float32 on their way here. Give the model what the dataset function gave."""
    if len(args) != 1 or named:
        return None
    [given] = args
    if isinstance(given, Tensor) and inputs[0].key is None:
        given = given.to(getattr(torch, inputs[0].type))
    elif isinstance(given, Tensor):
        parts = given.split([math.prod(each.shape) for each in inputs], dim=1)
        given = {
            key: part.reshape(-1, *shape).to(getattr(torch, type)).contiguous()
            for (key, shape, type), part in zip(inputs, parts, strict=True)
        }
    return ((), dict(given)) if by_keywords else ((given,), {})


def _as_logits(num_classes: int, _: nn.Module, args: Any, named: Any, output: Any) -> Any:
    """Undo a squeeze, and turn one logit z for two labels into (0, z), whose softmax is sigmoid(z)."""
    output = getattr(output, "logits", output)  # as Hugging Face's models give them
    if isinstance(output, Tensor) and output.ndim < 2:
        given = args[0] if args else named
        first = next(iter(given.values())) if isinstance(given, Mapping) else given
        output = output.reshape(len(first), -1)
    if isinstance(output, Tensor) and num_classes == 2 and output.shape[1:] == (1,):
        return torch.cat([torch.zeros_like(output), output], dim=1)
    return output


def are_probabilities(output: Tensor) -> bool:
    """Tell whether a model's output has been through a softmax or a sigmoid already."""
    step: Any = output.grad_fn
    while step and step.name().startswith(_RESHAPING):
        step = step.next_functions[-1][0]
    add_up = bool((output >= 0).all()) and torch.allclose(output.sum(dim=1).float(), torch.ones(1))
    return add_up or bool(step and step.name().startswith("Sigmoid"))
