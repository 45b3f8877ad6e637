"""The client's end of LipFed's exchange."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from flwr.common import Scalar
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.payload import pack, unpack
from lipfed_flwr.core.types import Payload
from lipfed_flwr.data.examples import Batch, feature_variances
from lipfed_flwr.methods.group_report import Report
from lipfed_flwr.methods.lipfed import strategy as keys
from lipfed_flwr.methods.lipfed.barrier import Barrier, BarrierShape
from lipfed_flwr.training.evaluation import Outcomes, outcomes, training_mode_copy
from lipfed_flwr.training.statistics import CROSS_ENTROPY, GroupLosses, Released


def has_references(received: Payload) -> bool:
    return keys.REFERENCES in received


def barrier_from(
    received: Payload,
    losses: GroupLosses | None,
    in_training: GroupLosses | None,
    device: torch.device,
    max_loss: float = math.inf,
) -> Barrier:
    """Return this round's barrier, given a BatchNorm model's losses in eval and training mode.

    References are risks in eval mode, but the barrier sees risks in training mode. With BatchNorm
    these differ, so each reference is shifted by the difference at this client. Otherwise the barrier
    would chase that difference, up to the point of a constant classifier.
    """
    shape, references = _shape(received), received[keys.REFERENCES]
    if shape.risk == CROSS_ENTROPY:
        shape = replace(shape, max_risk=max_loss)
    if losses and in_training:
        references = references + in_training.mean_risks(shape.risk) - losses.mean_risks(shape.risk)
    return Barrier(references, shape, device)


def report(
    received: Payload, losses: GroupLosses, variances: NDArray[np.float64], barrier: Barrier | None
) -> Payload:
    """Return all that LipFed sends to the server. Subgroups that are too small send zeros."""
    steps_held, steps = barrier.step_counts() if barrier else (0, 0)
    exact = Report.exact(losses, variances, _shape(received).risk)
    return exact.payload(keys.PREFIX) | {keys.STEPS_HELD: steps_held, keys.STEPS: steps}


def private_report(received: Payload, released: Released) -> Payload:
    """Return the same from noisy estimates. The counts of steps are exact, so they stay here."""
    return Report.noisy(released, _shape(received).risk).payload(keys.PREFIX)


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
        copy = training_mode_copy(model) if has_references(self._received) else None
        in_eval: list[Outcomes] = []
        in_training: list[Outcomes] = []

        def measuring() -> Iterator[tuple[Tensor, Tensor]]:
            for pair in batches:
                if isinstance(pair, Mapping):
                    raise InputError(
                        "Each batch must be (features, labels). For batches that are dicts, pass "
                        "((batch['image'], batch['label']) for batch in loader)."
                    )
                features, labels = pair
                batch = Batch(features, labels, labels)
                in_eval.append(outcomes(model, [batch]))
                if copy is not None and len(labels) > 1:
                    in_training.append(outcomes(copy, [batch], training=True))
                yield features, labels

        # A shuffling DataLoader draws random numbers, which must not change the training.
        with torch.random.fork_rng(devices=[]):
            self._variances = feature_variances(measuring(), num_classes)
        self._losses, self._barrier = _summed(in_eval, num_classes), None
        if has_references(self._received):
            shifted = _summed(in_training, num_classes) if in_training else None
            device = next(model.parameters()).device
            self._barrier = barrier_from(self._received, self._losses, shifted, device)

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self._barrier is None:
            return logits.new_zeros(())
        return self._barrier(cross_entropy(logits.float(), labels, reduction="none"), labels)

    def metrics(self) -> dict[str, Scalar]:
        return pack(report(self._received, self._losses, self._variances, self._barrier))


def _summed(parts: list[Outcomes], num_classes: int) -> GroupLosses:
    losses, correct, labels = (
        torch.cat([getattr(part, name) for part in parts])
        for name in ("losses", "correct", "labels")
    )
    return GroupLosses.of(
        losses, correct, labels, np.bincount(labels.numpy(), minlength=num_classes)
    )
