"""Measuring a model, in eval mode, on one client's examples."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lipfed_flwr.data.examples import Batch, Examples, Indices
from lipfed_flwr.errors import RunError
from lipfed_flwr.fairness.statistics import GroupLosses
from lipfed_flwr.task import Task

EVALUATION_BATCH_SIZE = 256
MEASURED_PER_GROUP = 150


@dataclass(frozen=True)
class Outcomes:
    """One value per example. These never leave the client."""

    losses: Tensor
    predictions: Tensor
    labels: Tensor
    groups: Tensor

    @property
    def correct(self) -> Tensor:
        return self.predictions == self.labels


@torch.no_grad()
def outcomes(model: nn.Module, batches: Iterable[Batch]) -> Outcomes:
    device = next(model.parameters()).device
    modes = {module: module.training for module in model.modules()}
    model.eval()
    parts = []
    for batch in batches:
        features, labels, groups = batch.to(device)
        logits = model(features)
        losses = cross_entropy(logits, labels, reduction="none")
        parts.append((losses, logits.argmax(dim=1), labels, groups))
    for module, training in modes.items():
        module.training = training
    result = Outcomes(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))
    if not result.losses.isfinite().all():
        raise RunError("the global model's loss is not finite. Lower learning-rate.")
    return result


def count_outcomes(model: nn.Module, examples: Examples, task: Task) -> dict[str, Indices]:
    """Count examples and correct predictions per group, and predictions per label."""
    result = outcomes(model, examples.in_order(EVALUATION_BATCH_SIZE))
    num_groups = len(task.groups)
    return {
        "count": np.bincount(result.groups.numpy(), minlength=num_groups),
        "correct": np.bincount(result.groups[result.correct].numpy(), minlength=num_groups),
        "predicted": np.bincount(result.predictions.numpy(), minlength=len(task.labels)),
    }


def measured_rows(groups: Indices, generator: np.random.Generator) -> Indices:
    """Pick the training examples that stand for each group: all of them, up to a limit.

    The limit is 150 a group, or more where there are few groups: about 1,500 a client.
    """
    order = generator.permutation(len(groups))
    present = np.unique(groups)
    limit = max(MEASURED_PER_GROUP, 10 * MEASURED_PER_GROUP // len(present))
    return np.sort(np.concatenate([order[groups[order] == group][:limit] for group in present]))


def group_losses(
    model: nn.Module, examples: Examples, rows: Indices, num_groups: int
) -> GroupLosses:
    result = outcomes(model, examples.in_order(EVALUATION_BATCH_SIZE, rows))
    size = examples.group_sizes(num_groups)
    return GroupLosses.of(result.losses, result.correct, result.groups, size)
