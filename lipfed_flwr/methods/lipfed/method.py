"""LipFed's clients: the method of our runs, and the same for a training loop of the user's own."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lipfed_flwr.config.options import Declaration
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.core.payload import CROSS_ENTROPY, pack_reply, unpack
from lipfed_flwr.core.types import Payload
from lipfed_flwr.data.examples import Batch, feature_variances
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.group_report import Report, check_report
from lipfed_flwr.methods.lipfed import options
from lipfed_flwr.methods.lipfed import strategy as server
from lipfed_flwr.methods.lipfed.barrier import Barrier, BarrierShape
from lipfed_flwr.methods.lipfed.strategy import (
    IS_WEIGHTED,
    MARGINS,
    PREFIX,
    REFERENCES,
    SHAPE,
    STEPS,
    STEPS_HELD,
    WEIGHT,
)
from lipfed_flwr.methods.method import Method, Strategy
from lipfed_flwr.training.augmentation import augmented
from lipfed_flwr.training.evaluation import (
    EVALUATION_BATCH_SIZE,
    Outcomes,
    outcomes,
    training_mode_copy,
)
from lipfed_flwr.training.hooks import Step, Turn
from lipfed_flwr.training.statistics import GroupLosses


class LipFed(options.LipFed, Method):
    """Each client minimises cross-entropy + psi(C - tolerance), the paper's Equation 7."""

    replies_under_privacy = True
    needs_only_sums = True
    site_instructions: ClassVar = {WEIGHT: (0, 1), MARGINS: (0, 10), REFERENCES: (0, math.inf)}

    @classmethod
    def wrap(cls, strategy: Strategy, setup: Setup) -> Strategy:
        own = {name: setup.settings.options[name] for name in Declaration.of(LipFed).fields}
        wrapped = server.LipFed(strategy, rounds=setup.settings.rounds, **own)
        wrapped.num_labels = len(setup.task.labels)
        return wrapped

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup) -> None:
        check_report(reply, PREFIX, client, setup, setup.settings.lipfed_risk)
        if not 0 <= reply.get(STEPS_HELD, 0) <= reply.get(STEPS, 0):
            raise ValueError("its counts of steps do not add up")

    @classmethod
    def _acts_on_steps(cls, settings: Settings) -> set[str]:
        has_no_term = cls.loss_term is LipFed.loss_term and settings.lipfed_barrier == "round"
        return super()._acts_on_steps(settings) - ({"loss_term"} if has_no_term else set())

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._group_margins = margins_from(turn.received, len(turn.task.labels), turn.device)
        self._barrier: Barrier | None = None
        if REFERENCES in turn.received:
            if turn.settings.dp_model_epsilon:
                raise RefusalError("with dp-model-epsilon it takes no barrier on each minibatch.")
            in_training = training_mode_losses(turn)
            both = (turn.received_model_losses(), in_training) if in_training else None
            clip = turn.settings.dp_loss_clip if turn.released else math.inf
            self._barrier = _barrier_from(turn.received, both, turn.device, clip)
        if not turn.released:
            turn.received_model_losses()  # for the reply, while the model is as it came

    def loss_term(self, step: Step) -> Tensor | None:
        return self._barrier(step.losses, step.batch.groups) if self._barrier else None

    def reply(self) -> Payload:
        settings = self.turn.settings
        reply = Report.of(self.turn, settings.lipfed_risk).payload(PREFIX)
        # The counts of steps are exact, and on very small batches they would count people.
        may_count = not self.turn.released and settings.batch_size >= settings.hide_below
        return reply | _step_counts(self._barrier if may_count else None)


def training_mode_losses(turn: Turn) -> GroupLosses | None:
    """Measure the received model as training sees it, if BatchNorm or `augment` makes that differ."""
    copy, augment = training_mode_copy(turn.model), turn.settings.augment
    if copy is None and not augment:
        return None
    random = turn.random("training mode")
    rows = random.permutation(turn.measured_rows)
    batches = turn.examples.in_order(EVALUATION_BATCH_SIZE, rows)
    if copy is not None:  # of equal size: BatchNorm cannot take a last batch of one example
        parts = np.array_split(rows, math.ceil(len(rows) / EVALUATION_BATCH_SIZE))
        batches = map(turn.examples.batch, parts)
    batches = (augmented(batch.to(turn.device), augment, random) for batch in batches)
    found = outcomes(turn.model if copy is None else copy, batches, training=copy is not None)
    return GroupLosses.of(found.losses, found.correct, found.groups, turn.group_sizes)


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
            variances = feature_variances(measuring(), num_classes)
        losses, device = _summed(in_eval, num_classes), next(model.parameters()).device
        self._report = Report.exact(losses, variances, json.loads(self._received[SHAPE])["risk"])
        self._margins = margins_from(self._received, num_classes, device)
        self._barrier: Barrier | None = None
        self._is_weighted = False
        if REFERENCES in self._received:
            both = (losses, _summed(in_training, num_classes)) if in_training else None
            self._barrier = _barrier_from(self._received, both, device)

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
        reply = self._report.payload(PREFIX) | _step_counts(self._barrier)
        return pack_reply(reply | {IS_WEIGHTED: int(self._is_weighted)}, self._received)


def _summed(parts: list[Outcomes], num_classes: int) -> GroupLosses:
    losses, correct, labels = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("losses", "correct", "groups")
    )
    return GroupLosses.of(losses, correct, labels, np.bincount(labels, minlength=num_classes))


def margins_from(received: Payload, num_labels: int, device: torch.device) -> Tensor | None:
    """Return, groups by labels, the margins of the groups that differ from each in the label alone."""
    if MARGINS not in received:
        return None
    by_attributes = np.asarray(received[MARGINS], np.float32).reshape(num_labels, -1).T
    return torch.from_numpy(np.concatenate([by_attributes] * num_labels)).to(device)


def _barrier_from(
    received: Payload,
    in_both_modes: tuple[GroupLosses, GroupLosses] | None,
    device: torch.device,
    max_loss: float = math.inf,
) -> Barrier:
    """Return this round's barrier, given the losses in eval and training mode if these differ.

    References are risks in eval mode, but the barrier sees risks in training mode. So each reference
    is shifted by the difference at this client. Otherwise the barrier would chase that difference, up
    to the point of a constant classifier.
    """
    shape, references = BarrierShape(**json.loads(received[SHAPE])), received[REFERENCES]
    if shape.risk == CROSS_ENTROPY:
        shape = replace(shape, max_risk=max_loss)
    if in_both_modes:
        in_eval, in_training = (losses.mean_risks(shape.risk) for losses in in_both_modes)
        references = references + in_training - in_eval
    return Barrier(references, shape, device)


def _step_counts(barrier: Barrier | None) -> Payload:
    held, steps = barrier.step_counts() if barrier else (0, 0)
    return {STEPS_HELD: held, STEPS: steps} if steps else {}
