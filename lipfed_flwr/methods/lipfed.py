"""LipFed: the exchange of subgroup risks on the server, and the barrier term on each client."""

from collections.abc import Callable

from flwr.server.strategy import Strategy
from torch import Tensor

from lipfed_flwr.methods.method import Method
from lipfed_flwr.settings import LIPFED, Settings, names_in
from lipfed_flwr.strategies.lipfed import LipFed
from lipfed_flwr.strategies.lipfed_client import barrier_from, has_references, report
from lipfed_flwr.task import Task
from lipfed_flwr.training.hooks import Payload, Step, Turn


class LipFedMethod(Method):
    """Each client minimises cross-entropy + psi(C - tolerance), the paper's Equation 7."""

    @classmethod
    def wrap(cls, strategy: Strategy, settings: Settings) -> Strategy:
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

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._losses, self._barrier = turn.received_model_losses(), None
        if has_references(turn.received):
            in_training = turn.training_mode_losses()
            self._barrier = barrier_from(turn.received, self._losses, in_training, turn.device)

    def loss_term(self, step: Step) -> Tensor | None:
        return self._barrier(step.losses, step.batch.groups) if self._barrier else None

    def reply(self) -> Payload:
        variances = self.turn.examples.group_variances(len(self.turn.task.groups))
        return report(self.turn.received, self._losses, variances, self._barrier)
