"""LipFed: the exchange of subgroup risks on the server, and the barrier term on each client."""

import math
from collections.abc import Callable

from flwr.server.strategy import Strategy
from torch import Tensor

from lipfed_flwr.config.settings import LIPFED, Settings, names_in
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.group_report import check_report
from lipfed_flwr.methods.lipfed.own_loop import (
    barrier_from,
    has_references,
    private_report,
    report,
)
from lipfed_flwr.methods.lipfed.strategy import PREFIX, STEPS, STEPS_HELD, LipFed
from lipfed_flwr.methods.method import Method
from lipfed_flwr.training.hooks import Step, Turn


class LipFedMethod(Method):
    """Each client minimises cross-entropy + psi(C - tolerance), the paper's Equation 7."""

    replies_under_privacy = True

    @classmethod
    def wrap(cls, strategy: Strategy, setup: Setup) -> Strategy:
        settings = setup.settings
        return LipFed(
            strategy, rounds=settings.rounds, **settings.model_dump(include=names_in(LIPFED))
        )

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        first_round = max(settings.lipfed_warmup_rounds or 0, 1) + 1
        if settings.lipfed_weight and settings.rounds < first_round:
            warn(
                f"LipFed's barrier starts in round {first_round}, so it has no effect in this run. "
                "Raise rounds, or lower lipfed-warmup-rounds."
            )

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup) -> None:
        check_report(reply, PREFIX, client, setup, setup.settings.lipfed_risk)
        if not 0 <= reply.get(STEPS_HELD, 0) <= reply.get(STEPS, 0):
            raise ValueError("its counts of steps do not add up")

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        in_training = turn.training_mode_losses() if has_references(turn.received) else None
        # A private client has been measured for its release, and needs this only for BatchNorm.
        losses = turn.received_model_losses() if in_training or not turn.released else None
        self._barrier = None
        if has_references(turn.received):
            clip = turn.settings.dp_loss_clip if turn.released else math.inf
            self._barrier = barrier_from(turn.received, losses, in_training, turn.device, clip)

    def loss_term(self, step: Step) -> Tensor | None:
        return self._barrier(step.losses, step.batch.groups) if self._barrier else None

    def reply(self) -> Payload:
        turn = self.turn
        if turn.released:
            return private_report(turn.received, turn.released)
        variances = turn.examples.group_variances(len(turn.task.groups))
        return report(turn.received, turn.received_model_losses(), variances, self._barrier)
