"""A model's state as NumPy arrays, which is how it travels and is stored."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lipfed_flwr.core.types import Weights


def get_weights(model: nn.Module) -> Weights:
    """Return a copy of the parameters and buffers, in the order of the state dict."""
    return {name: value.cpu().numpy().copy(order="C") for name, value in model.state_dict().items()}


def set_weights(model: nn.Module, arrays: Iterable[NDArray[Any]]) -> None:
    names = model.state_dict()
    model.load_state_dict({name: torch.tensor(a) for name, a in zip(names, arrays, strict=True)})


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def trainable_names(model: nn.Module) -> list[str]:
    """Return the state dict's keys that training changes, tied weights under each name."""
    parameters = model.named_parameters(remove_duplicate=False)
    return [name for name, value in parameters if value.requires_grad]


def all_finite(arrays: Iterable[NDArray[Any]]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def update_weights(model: nn.Module, some: Weights) -> None:
    """Replace these entries of the state dict, and leave the others."""
    if some:
        model.load_state_dict(model.state_dict() | {n: torch.tensor(a) for n, a in some.items()})


def with_weights(model: nn.Module, some: Weights) -> nn.Module:
    """Return a copy of the model, in which these entries are replaced."""
    update_weights(copy := deepcopy(model), some)
    return copy
