"""LipFed's client side, for a training loop of the user's own."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.payload import pack_reply, unpack
from lipfed_flwr.data.examples import Batch, feature_variances
from lipfed_flwr.methods.lipfed.barrier import Barrier
from lipfed_flwr.methods.lipfed.method import barrier_from, exact_reply, margins_from
from lipfed_flwr.methods.lipfed.strategy import IS_WEIGHTED, PREFIX, REFERENCES, SHAPE, WEIGHT
from lipfed_flwr.training.evaluation import Outcomes, outcomes, training_mode_copy
from lipfed_flwr.training.statistics import GroupLosses


class LipFedBarrier:
    """LipFed for a training loop of your own, under a server whose Strategy `LipFed` wraps.

    Build it in `@app.train()` or `fit`, once the model holds the global weights.

    Args:
        model: The model as received. It is measured, and not changed.
        batches: Pairs of (features, labels), such as the training DataLoader.
        config: The message's `ConfigRecord`, or the config that `fit` received.
        num_classes: The number of labels.

    Raises:
        InputError: The server does not use `LipFed`, or a batch is not a pair.

    Example:
        barrier = LipFedBarrier(model, loader, config, num_classes=10)
        loss = cross_entropy(logits, labels) + barrier(logits, labels)  # in each step
        metrics = MetricRecord({"num-examples": len(loader.dataset), **barrier.metrics()})
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Sequence[Tensor]],
        config: Mapping[str, Any],
        num_classes: int,
    ) -> None:
        self._received = unpack({k: v for k, v in config.items() if k.startswith(PREFIX)})
        if SHAPE not in self._received:
            raise InputError(
                "The server sent nothing for LipFed. Wrap its Strategy in LipFed(...), and pass the "
                'config that it sent: msg.content["config"], or the argument of fit().'
            )
        copy = training_mode_copy(model) if REFERENCES in self._received else None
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
        self._losses, device = _summed(in_eval, num_classes), next(model.parameters()).device
        self._margins = margins_from(self._received, num_classes, device)
        self._barrier: Barrier | None = None
        self._is_weighted = False
        if REFERENCES in self._received:
            shifted = _summed(in_training, num_classes) if in_training else None
            self._barrier = barrier_from(self._received, self._losses, shifted, device)

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the term to add to this batch's loss. It is 0 until there are references."""
        logits = logits.float()
        if self._margins is not None:
            return cross_entropy(logits - self._margins[0], labels) - cross_entropy(logits, labels)
        if self._barrier is None:
            return logits.new_zeros(())
        term = self._barrier(cross_entropy(logits, labels, reduction="none"), labels)
        return term - term.detach() + self._barrier.last_value()  # the value, for users who log it

    def weighted(self, num_examples: int) -> int:
        """Return the number of examples to reply with: times this round's weight, which is at most 1.

        It is needed under secure aggregation, where the server gets only the sum. Call it before
        `metrics`.
        """
        self._is_weighted = True
        return math.ceil(num_examples * float(self._received.get(WEIGHT, 1)))

    def metrics(self) -> dict[str, Any]:
        """Return the subgroup statistics, for the reply's `MetricRecord` or the metrics of `fit`."""
        reply = exact_reply(self._received, self._losses, self._variances, self._barrier)
        return pack_reply(reply | {IS_WEIGHTED: int(self._is_weighted)}, self._received)


def _summed(parts: list[Outcomes], num_classes: int) -> GroupLosses:
    losses, correct, labels = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("losses", "correct", "groups")
    )
    return GroupLosses.of(losses, correct, labels, np.bincount(labels, minlength=num_classes))
