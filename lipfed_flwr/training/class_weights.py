"""`class-weight = balanced`: every label counts alike in the training loss."""

import torch
from torch import Tensor

from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.examples import Batch
from lipfed_flwr.training.hooks import TrainingHooks, Turn


def balanced_weights(group_sizes: Indices | Floats, num_labels: int, least: float = 1) -> Floats:
    """Return w_y = n / (L n_y), from the training examples of all clients, clients by groups.

    L is the number of labels that occur, so the mean weight is 1. No n_y counts as under `least`.
    """
    counts = group_sizes.sum(axis=0).reshape(num_labels, -1).sum(axis=1)
    weights: Floats = counts.sum() / ((counts > 0).sum() * counts.clip(min=least))
    return weights


class ClassWeights(TrainingHooks):
    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._weights = torch.tensor(turn.class_weights, device=turn.device)

    def example_weights(self, batch: Batch) -> Tensor:
        return self._weights[batch.labels]
