"""Making a user's model fit the training loop, without changing the names of its weights."""

from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lipfed_flwr.training.evaluation import in_mode

_RESHAPING = ("Cat", "View", "Reshape", "Squeeze", "Unsqueeze")


@torch.no_grad()
def make_usable(model: nn.Module, input_shape: tuple[int, ...], num_classes: int) -> None:
    """Give lazy layers their weights, keep constant masks at home, and shape the output."""
    features = torch.zeros(2, *input_shape)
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

    if not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
        model.register_forward_hook(partial(_as_logits, num_classes))


def _as_logits(num_classes: int, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    """Undo a squeeze, and turn one logit z for two labels into (0, z), whose softmax is sigmoid(z)."""
    if isinstance(output, Tensor) and output.ndim < 2:
        output = output.reshape(len(inputs[0]), -1)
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
