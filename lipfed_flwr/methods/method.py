"""The interface of a method: the same for ours, the baselines and a user's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import getattr_static
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from flwr.server.strategy import Strategy
from numpy.typing import ArrayLike

from lipfed_flwr.config.options import NoOptions, options_of
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Payload
from lipfed_flwr.data.examples import Examples
from lipfed_flwr.methods.declarations import Sharing
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.training.hooks import TrainingHooks, Turn

if TYPE_CHECKING:
    from torch import nn

Instructions = Callable[[int], Payload]
Check = Callable[[int, Payload], object]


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

    Options: ClassVar[Any] = NoOptions
    """A pydantic model, whose fields become settings. A field is a number, bool, text or Literal, and
    may be None. Its alias is the setting's whole name."""

    server_rule: ClassVar[type[Strategy] | None] = None
    """Usually a subclass of `FedAvg`. None leaves the rule to another part, or to FedAvg."""

    replies_under_privacy: ClassVar[bool] = False
    """Declares that `reply` and `closing_step` return no exact statistic, and none that is measured
    on a site's own model. Without it a private run refuses a method that has either."""

    trains_privately: ClassVar[bool] = False
    """Declares that the hooks treat each example by itself, and that nothing else of the shared model
    or a reply follows from the training rows. `dp-model-epsilon` needs it, in the class itself."""

    needs_only_sums: ClassVar[bool] = False
    """Declares that `reply` and `closing_step` return only a few statistics, and that `wrap` reads no
    single update. Secure aggregation refuses a class that overrides one of them without it."""

    model_replies: ClassVar[tuple[str, ...]] = ()
    """Prefixes of `reply`'s keys that go on with the name of an array of the model, and have its
    shape. Secure aggregation masks those entries, and the server rule gets their mean."""

    site_instructions: ClassVar[Mapping[str, tuple[float, float]]] = {}
    """The entries of `turn.received` that may differ by site in a secure sum, with their limits."""

    needs_sgd: ClassVar[bool] = False
    """Declares that its mathematics holds for SGD alone, so that a run with Adam refuses it."""

    takes_server_momentum: ClassVar[bool] = True
    """False leaves out `server-momentum`, for a method that has its own or that it does not suit."""

    trains_locally: ClassVar[bool] = True
    """False skips local training, for a rule that works from `reply`. Then it joins no other part."""

    has_site_models: ClassVar[bool] = False
    """Declares that sites keep something in `turn.site`, and are scored and predict with that."""

    shares: ClassVar[Sharing] = "models"
    """What leaves a site to train on. Only a reference has another value, and joins no other part."""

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
    def check_model(
        cls, model: nn.Module, settings: Settings, task: Task, warn: Callable[[str], None]
    ) -> None:
        """Raise `InputError` if the method cannot work with this model, which is a spare one."""

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup) -> None:
        """Raise `ValueError` to reject a reply, on the server. NaN and infinity never get here."""

    @classmethod
    def client_weights(cls, setup: Setup) -> ArrayLike | None:
        """Return a factor above 0 on each client's size, in place of `site-weights`, or None."""
        return None

    @classmethod
    def held_out_rows(
        cls, examples: Examples, settings: Settings, random: np.random.Generator
    ) -> ArrayLike:
        """Return the numbers of a site's training examples that go to `turn.held_out`.

        They must be the same at every call, and `random` starts the same each time.
        """
        return []

    @classmethod
    def own_parameters(cls, model: nn.Module) -> list[str]:
        """Return the keys of the state dict that a site carries from turn to turn as its own."""
        return []

    def after_training(self) -> None:
        """Called last in a turn, when the model for the server is settled."""

    @classmethod
    def close(cls, closing: Closing) -> None:
        """Lead the exchanges after the last round, on the server, with `closing.ask`."""

    def closing_step(self, step: str) -> Payload:
        """Take a site's part in one of those, and return its reply.

        `turn.model` is the last global model, and `turn.round` is one more than `rounds`.
        """
        return {}

    def train(
        self,
        model: nn.Module,
        *hooks: Callable[[Turn], TrainingHooks],
        examples: Examples | None = None,
        steps: int | None = None,
        **settings: Any,
    ) -> None:
        """Train another model in place, with the run's training loop, batches and class weights.

        Args:
            model: Such as `turn.site_model()`.
            hooks: Methods, or functions that make one from a turn. The run's parts do not act here.
            examples: Unset: `turn.examples`.
            steps: How many steps to take. Unset: `local-epochs` passes.
            settings: Training settings that differ from the run's.

        Raises:
            RunError: The loss is not finite.

        Example:
            self.train(own := self.turn.site_model(), steps=200, learning_rate=0.001)
            self.turn.keep(own)
        """
        from lipfed_flwr.training.loop import Loop, seed_torch

        if unknown := settings.keys() - dict(self.turn.settings).keys():
            raise TypeError(f"There is no setting '{min(unknown)}'.")
        turn = replace(
            self.turn,
            model=model,
            examples=self.turn.examples if examples is None else examples,
            settings=self.turn.settings.changed(**settings),
            steps=0,
            planned_steps=steps,
        )
        if len(turn.examples):
            seed_torch(turn)
            Loop(turn, [hook(turn) for hook in hooks]).train()

    @classmethod
    def _closing_steps(cls, sites: Sequence[Self], step: str) -> list[Payload]:
        """Take the closing step of each site in a stack."""
        return [site.closing_step(step) for site in sites]

    @classmethod
    def _acts_on_steps(cls, settings: Settings) -> set[str]:
        """Return the hooks that it uses, of those that keep clients from training together."""
        names = {"transform_batch", "training_logits", "loss_term", "correct_gradients"}
        return set(filter(cls._overrides, {*names, "own_parameters"}))

    @classmethod
    def _overrides(cls, name: str) -> bool:
        return getattr_static(cls, name) is not getattr_static(Method, name)

    @classmethod
    def _warning_after(cls, rounds: Sequence[Mapping[str, Any]]) -> str | None:
        """Return what the user should know of a finished run, given the rows of `rounds.csv`."""
        return None


@dataclass(frozen=True)
class Closing:
    """What `Method.close` gets. The exchanges start again after a kill, and after more rounds."""

    setup: Setup
    _exchange: Callable[[str, Instructions, Check], dict[int, Payload]] = field(repr=False)
    _fit_threshold: Callable[[], None] = field(repr=False)

    def ask(
        self, step: str, payload: Payload | Instructions | None = None, check: Check | None = None
    ) -> dict[int, Payload]:
        """Have every site run this method's `closing_step(step)`.

        Args:
            step: A name of the method's choice.
            payload: What arrives in `turn.received`, or a function that gives it for a client.
            check: Called with a client and its reply. It raises `ValueError` to reject that.

        Returns:
            The replies by client. Under a `quorum` some may be missing, and a site that has missed
            one step is not asked again.

        Raises:
            RunError: Too few sites answered.

        Example:
            counts = closing.ask("count")
            closing.ask("shift", {"total": sum(reply["count"] for reply in counts.values())})
        """
        instructions = payload if callable(payload) else lambda client: payload or {}
        return self._exchange(step, instructions, check or (lambda client, reply: None))

    def fit_threshold(self) -> None:
        """Fit a `threshold` that aims at a sensitivity now, and not after the last step.

        Later steps find it in `turn.site.threshold`. Without such a setting this does nothing.
        """
        self._fit_threshold()
