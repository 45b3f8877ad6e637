"""The interface of a method: the same for ours, the baselines and a user's own."""

from collections.abc import Callable
from typing import ClassVar

from flwr.server.strategy import Strategy

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.training.hooks import TrainingHooks


class Method(TrainingHooks):
    """Up to four parts: a server rule, a batch transform, a loss term and a gradient correction.

    The class describes the server's side. An instance serves one client for one round, through
    the methods of `TrainingHooks`.
    """

    server_rule: ClassVar[type[Strategy] | None] = None
    """Usually a subclass of `FedAvg`. None leaves the rule to another part, or to FedAvg."""

    replies_under_privacy: ClassVar[bool] = False
    """Your word that `reply` holds no exact statistic. Without it a private run refuses a reply."""

    @classmethod
    def wrap(cls, strategy: Strategy, setup: Setup) -> Strategy:
        """Return the Strategy to run, given the server rule. This is how LipFed joins any rule."""
        return strategy

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        """Raise `InputError` if the method cannot work here. Called before anything trains."""

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup) -> None:
        """Raise `ValueError` to reject a reply, on the server. NaN and infinity never get here."""
