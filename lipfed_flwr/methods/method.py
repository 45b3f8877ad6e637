"""The interface of a method: the same for ours, the baselines and a user's own."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from flwr.server.strategy import Strategy
from pydantic import BaseModel

from lipfed_flwr.config.options import NoOptions, options_of
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.training.hooks import TrainingHooks


class Method(TrainingHooks):
    """The base class of a training method. Every part is optional.

    The class describes the server's side. An instance serves one client for one round, through
    `transform_batch`, `example_weights`, `loss_term`, `correct_gradients` and `reply`.

    Example:
        class Calm(Method):
            class Options(pydantic.BaseModel):
                strength: float = 0.001  # the setting calm-strength

            def loss_term(self, step):
                return self.options.strength * step.logits.square().mean()
    """

    Options: ClassVar[type[BaseModel]] = NoOptions

    server_rule: ClassVar[type[Strategy] | None] = None
    """Usually a subclass of `FedAvg`. None leaves the rule to another part, or to FedAvg."""

    replies_under_privacy: ClassVar[bool] = False
    """Declares that `reply` holds no exact statistic. Without it a private run refuses a reply."""

    @cached_property
    def options(self) -> Any:
        """This run's values of `Options`."""
        return options_of(type(self), self.turn.settings)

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

    @classmethod
    def _warning_after(cls, rounds: Sequence[Mapping[str, Any]]) -> str | None:
        """Return what the user should know of a finished run, given the rows of `rounds.csv`."""
        return None

    @classmethod
    def _advice_on_noisy_variances(cls, settings: Settings) -> str | None:
        """Return what helps, apart from a larger budget. None if the method uses no variances."""
        return None
