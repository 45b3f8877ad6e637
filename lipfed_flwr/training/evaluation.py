"""Measuring a model, in eval mode, on one client's examples."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.types import Indices, Marks
from lipfed_flwr.data.examples import Batch, Examples, joined_batch

EVALUATION_BATCH_SIZE = 256
_VALUES_IN_A_SHARED_BATCH = 2**19


@dataclass(frozen=True)
class Outcomes:
    """One value per example. These never leave the client."""

    losses: NDArray[Any]
    logits: NDArray[Any]
    correct: Marks
    groups: Indices

    def split(self, sizes: Iterable[int]) -> list["Outcomes"]:
        spans = starmap(slice, pairwise(accumulate(sizes, initial=0)))
        return [Outcomes(*(column[span] for column in vars(self).values())) for span in spans]


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Afterwards every layer has its own mode again."""
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@torch.no_grad()
def outcomes(
    model: nn.Module, batches: Iterable[Batch], training: bool = False, checked: bool = True
) -> Outcomes:
    device = next(model.parameters()).device
    parts = []
    with in_mode(model, training):
        for batch in batches:
            features, labels, groups = batch.to(device)
            logits = model(features)
            losses = cross_entropy(logits, labels, reduction="none")
            parts.append((losses, logits, logits.argmax(dim=1) == labels, groups))
    result = Outcomes(*(torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)))
    if checked and not np.isfinite(result.losses).all():
        raise RunError("the global model's loss is not finite. Lower learning-rate.")
    return result


def outcomes_of_each(
    model: nn.Module, parts: Sequence[tuple[Examples, Indices]], epoch: int | None = None
) -> list[Outcomes]:
    """Measure one model on these rows of each client. Small clients share a batch."""
    if len(parts) == 1:
        [(examples, rows)] = parts
        return [outcomes(model, examples.in_order(EVALUATION_BATCH_SIZE, rows, epoch))]
    size = max(_VALUES_IN_A_SHARED_BATCH // parts[0][0].tensor(parts[0][1][:1], epoch).numel(), 1)

    def shared() -> Iterator[Batch]:
        waiting, held = [], 0
        for examples, rows in parts:
            for start in range(0, len(rows), size):
                waiting.append((examples, own := rows[start : start + size]))
                if (held := held + len(own)) >= size:
                    yield joined_batch(waiting, epoch)
                    waiting, held = [], 0
        if waiting:
            yield joined_batch(waiting, epoch)

    return outcomes(model, shared()).split(len(rows) for _, rows in parts)


def training_mode_copy(model: nn.Module) -> nn.Module | None:
    """Return a copy to measure in training mode, if the model has BatchNorm and so differs there."""
    has_batch_norm = any(isinstance(module, _BatchNorm) for module in model.modules())
    return deepcopy(model) if has_batch_norm else None
