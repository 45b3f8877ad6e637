"""A model's state and logits as NumPy arrays, which is how they travel and are stored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.types import Floats, Indices, Weights
from lipfed_flwr.data.examples import Examples, Features

if TYPE_CHECKING:
    from torch import nn

WEIGHT, BIAS = "1.weight", "1.bias"
_FEATURES_IN_A_BATCH = 2**16


@dataclass(frozen=True)
class Linear:
    """The model `logistic` in NumPy, for the exact methods, which do without PyTorch.

    During a run, `weights` has entries of the method's beside those of the state dict.
    """

    weights: Weights

    @classmethod
    def of(cls, coefficients: Floats) -> Self:
        """Each row has the intercept and the slopes of a label's log-odds against the first's."""
        rows = np.vstack([np.zeros(coefficients.shape[1]), coefficients])
        return cls({WEIGHT: rows[:, 1:].copy(), BIAS: rows[:, 0].copy()})

    @property
    def coefficients(self) -> Floats:
        return np.column_stack([self.weights[BIAS], self.weights[WEIGHT]])[1:].astype(np.float64)

    @property
    def state_dict(self) -> Weights:
        """As a run stores it, and as PyTorch's `logistic` loads it."""
        return {name: self.weights[name].astype(np.float32) for name in (WEIGHT, BIAS)}

    def __call__(self, features: Features) -> Floats:
        return np.asarray(features.astype(np.float64) @ self.weights[WEIGHT].T + self.weights[BIAS])

    def batches(self, examples: Examples) -> Iterator[Indices]:
        """Yield the examples' numbers, in parts whose features stay in the cache."""
        size = max(_FEATURES_IN_A_BATCH // self.weights[WEIGHT].shape[1], 1024)
        return (np.arange(s, min(s + size, len(examples))) for s in range(0, len(examples), size))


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
    from lipfed_flwr.training.evaluation import EVALUATION_BATCH_SIZE, outcomes

    return outcomes(model, examples.in_order(EVALUATION_BATCH_SIZE, epoch=epoch)).logits
