"""LipFed: the exchange of subgroup risks on the server, and the barrier term on each client."""

import json
import math
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from lipfed_flwr.config.options import Declaration
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.payload import CROSS_ENTROPY
from lipfed_flwr.core.types import Floats, Payload
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.group_report import Report, check_report
from lipfed_flwr.methods.lipfed import options
from lipfed_flwr.methods.lipfed import strategy as server
from lipfed_flwr.methods.lipfed.barrier import Barrier, BarrierShape
from lipfed_flwr.methods.lipfed.strategy import (
    MARGINS,
    PREFIX,
    REFERENCES,
    SHAPE,
    STEPS,
    STEPS_HELD,
    WEIGHT,
)
from lipfed_flwr.methods.method import Method, Strategy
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
        if REFERENCES in turn.received and turn.settings.dp_model_epsilon:
            raise RefusalError("with dp-model-epsilon it takes no barrier on each minibatch.")
        in_training = turn.training_mode_losses() if REFERENCES in turn.received else None
        # A private client has been measured for its release, and needs this only for BatchNorm.
        losses = turn.received_model_losses() if in_training or not turn.released else None
        self._group_margins = margins_from(turn.received, len(turn.task.labels), turn.device)
        self._barrier: Barrier | None = None
        if REFERENCES in turn.received:
            clip = turn.settings.dp_loss_clip if turn.released else math.inf
            self._barrier = barrier_from(turn.received, losses, in_training, turn.device, clip)

    def loss_term(self, step: Step) -> Tensor | None:
        return self._barrier(step.losses, step.batch.groups) if self._barrier else None

    def reply(self) -> Payload:
        turn = self.turn
        if turn.released:  # the counts of steps are exact, so they stay here
            return Report.noisy(turn.released, self.options.risk).payload(PREFIX)
        variances = turn.examples.group_variances(len(turn.task.groups))
        # Steps on batches of so few would count people.
        counted = self._barrier if turn.settings.batch_size >= turn.settings.hide_below else None
        return exact_reply(turn.received, turn.received_model_losses(), variances, counted)


def margins_from(received: Payload, num_labels: int, device: torch.device) -> Tensor | None:
    """Return, groups by labels, the margins of the groups that differ from each in the label alone."""
    if MARGINS not in received:
        return None
    by_attributes = np.asarray(received[MARGINS], np.float32).reshape(num_labels, -1).T
    return torch.from_numpy(np.concatenate([by_attributes] * num_labels)).to(device)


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
    shape, references = _shape(received), received[REFERENCES]
    if shape.risk == CROSS_ENTROPY:
        shape = replace(shape, max_risk=max_loss)
    if losses and in_training:
        references = references + in_training.mean_risks(shape.risk) - losses.mean_risks(shape.risk)
    return Barrier(references, shape, device)


def exact_reply(
    received: Payload,
    losses: GroupLosses,
    variances: Floats,
    barrier: Barrier | None,
) -> Payload:
    """Return all that LipFed sends to the server. Subgroups that are too small send zeros."""
    steps_held, steps = barrier.step_counts() if barrier else (0, 0)
    exact = Report.exact(losses, variances, _shape(received).risk)
    return exact.payload(PREFIX) | {STEPS_HELD: steps_held, STEPS: steps}


def _shape(received: Payload) -> BarrierShape:
    return _read_shape(received[SHAPE])


@lru_cache(maxsize=1)  # all the clients of a round get the same
def _read_shape(text: str) -> BarrierShape:
    return BarrierShape(**json.loads(text))
