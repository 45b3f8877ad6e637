"""The client's end of LipFed's exchange."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from flwr.common import Scalar
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lipfed_flwr.data.examples import Batch
from lipfed_flwr.errors import InputError
from lipfed_flwr.fairness.barrier import Barrier, BarrierShape
from lipfed_flwr.fairness.statistics import GroupLosses, feature_variances
from lipfed_flwr.strategies import lipfed as keys
from lipfed_flwr.strategies.wire import pack, unpack
from lipfed_flwr.training.evaluation import outcomes
from lipfed_flwr.training.hooks import Payload


def barrier_from(received: Payload, device: torch.device) -> Barrier | None:
    """Return this round's barrier, or None while the server sends no references."""
    if keys.REFERENCES not in received:
        return None
    return Barrier(received[keys.REFERENCES], _shape(received), device)


def report(
    received: Payload, losses: GroupLosses, variances: NDArray[np.float64], barrier: Barrier | None
) -> Payload:
    """Return all that LipFed sends to the server. Subgroups that are too small send zeros."""
    steps_held, steps = barrier.step_counts() if barrier else (0, 0)
    return {
        keys.COUNTS: losses.measured * losses.shared,
        keys.RISK_SUMS: losses.risk_sum(_shape(received).risk) * losses.shared,
        keys.VARIANCES: variances * losses.shared,
        keys.STEPS_HELD: steps_held,
        keys.STEPS: steps,
    }


def _shape(received: Payload) -> BarrierShape:
    return BarrierShape(**json.loads(received[keys.SHAPE]))


class LipFedBarrier:
    """LipFed for a training loop of your own, under a server whose Strategy `LipFed` wraps.

    Build it in `fit`, once the model holds the global weights. It measures that model on `batches`
    of (features, labels), such as the training DataLoader. Add `barrier(logits, labels)` to each
    step's loss, and return `barrier.metrics()` among fit's metrics.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Sequence[Tensor]],
        config: Mapping[str, Scalar],
        num_classes: int,
    ) -> None:
        self._received = unpack({k: v for k, v in config.items() if k.startswith(keys.PREFIX)})
        if keys.SHAPE not in self._received:
            raise InputError(
                "The server sent nothing for LipFed. Wrap its Strategy in LipFed(...)."
            )
        measured = []

        def measuring() -> Iterator[tuple[Tensor, Tensor]]:
            for batch in batches:
                if isinstance(batch, Mapping):
                    raise InputError(
                        "Each batch must be (features, labels). For batches that are dicts, pass "
                        "((batch['image'], batch['label']) for batch in loader)."
                    )
                features, labels = batch
                measured.append(outcomes(model, [Batch(features, labels, labels)]))
                yield features, labels

        # A shuffling DataLoader draws random numbers, which must not change the training.
        with torch.random.fork_rng(devices=[]):
            self._variances = feature_variances(measuring(), num_classes)
        losses, correct, labels = (
            torch.cat([getattr(part, name) for part in measured])
            for name in ("losses", "correct", "labels")
        )
        size = np.bincount(labels.numpy(), minlength=num_classes)
        self._losses = GroupLosses.of(losses, correct, labels, size)
        self._barrier = barrier_from(self._received, next(model.parameters()).device)

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self._barrier is None:
            return logits.new_zeros(())
        return self._barrier(cross_entropy(logits.float(), labels, reduction="none"), labels)

    def metrics(self) -> dict[str, Scalar]:
        return pack(report(self._received, self._losses, self._variances, self._barrier))
