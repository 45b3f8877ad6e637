"""A model's state and logits as NumPy arrays, which is how they travel and are stored."""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.types import Weights
from lipfed_flwr.data.examples import Examples
from lipfed_flwr.training.linear import Linear

if TYPE_CHECKING:
    from torch import nn


def get_weights(model: nn.Module | Linear) -> Weights:
    """Return a copy of the parameters and buffers, in the order of the state dict."""
    if isinstance(model, Linear):
        return dict(model.weights)
    return {name: value.cpu().numpy().copy(order="C") for name, value in model.state_dict().items()}


def set_weights(model: nn.Module, arrays: Iterable[NDArray[Any]]) -> None:
    import torch

    names = model.state_dict()
    model.load_state_dict({name: torch.tensor(a) for name, a in zip(names, arrays, strict=True)})


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def trainable_names(model: nn.Module | Linear) -> list[str]:
    """Return the state dict's keys that training changes, tied weights under each name."""
    if isinstance(model, Linear):
        return list(model.weights)
    parameters = model.named_parameters(remove_duplicate=False)
    return [name for name, value in parameters if value.requires_grad]


def all_finite(arrays: Iterable[NDArray[Any]]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def update_weights(model: nn.Module, some: Weights) -> None:
    """Replace these entries of the state dict, and leave the others."""
    import torch

    if some:
        model.load_state_dict(model.state_dict() | {n: torch.tensor(a) for n, a in some.items()})


def with_weights(model: nn.Module | Linear, some: Weights) -> nn.Module:
    """Return a copy of the model, in which these entries are replaced."""
    if isinstance(model, Linear):
        return cast("nn.Module", Linear(model.weights | some))
    update_weights(copy := deepcopy(model), some)
    return copy


def get_logits(model: nn.Module | Linear, examples: Examples, epoch: int | None = None) -> Any:
    """Return the logits in eval mode, a row for each example."""
    if isinstance(model, Linear):
        return np.concatenate(
            [model(examples.features(at, epoch)) for at in model.batches(examples)]
        )
    from lipfed_flwr.training.evaluation import logits_of

    return logits_of(model, examples, epoch)
