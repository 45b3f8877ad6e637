"""FedAvg (McMahan et al. 2017), which is also the base class of every other server rule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from flwr.common import (
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy
from numpy.typing import ArrayLike, NDArray

from lipfed_flwr.config.options import Declaration, NoOptions, method_classes, options_of
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.payload import CORRECT, CROSS_ENTROPY, asking_for, pack, unpack, view_of
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Floats, Payload, Weights
from lipfed_flwr.training.schedule import scheduled

# What a server rule can ask for, and the key of its sums in the reply.
SUMS_FOR_RULE = {CROSS_ENTROPY: "group-loss-sums", CORRECT: "group-correct"}
SQUARED_LENGTH = "squared-length"


class _ReplyWeights(Mapping[str, NDArray[Any]]):
    """A reply's arrays, read one at a time, so that a round's models need not fit in memory."""

    def __init__(self, places: dict[str, int], parameters: Parameters) -> None:
        self._places, self._tensors = places, parameters.tensors

    def __getitem__(self, name: str) -> NDArray[Any]:
        return view_of(self._tensors[self._places[name]])

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


@dataclass(frozen=True)
class Setup:
    """What the server knows before round one. `trainable` names the arrays that training changes."""

    settings: Settings
    task: Task
    initial_model: Weights
    trainable: list[str]
    group_sizes: NDArray[np.int64]
    """Training examples, clients by groups. With privacy on they are noisy."""
    counted_sizes: NDArray[np.int64] | None = None
    """The size that each client counts as, if `site-weights` or `client_weights` changes that."""

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.group_sizes.sum(axis=1) if self.counted_sizes is None else self.counted_sizes

    @property
    def counted_group_sizes(self) -> Floats:
        """`group_sizes` in the mix that is trained on, where a site may count as less or more."""
        return np.asarray(self.group_sizes * (self.sizes / self.group_sizes.sum(axis=1))[:, None])

    @property
    def clients_per_round(self) -> int:
        return max(1, int(self.settings.fraction_fit * len(self.group_sizes) + 0.5))

    def named(self, model: Parameters) -> Weights:
        """Return a model that is in Flower's form as a state dict."""
        return dict(zip(self.initial_model, parameters_to_ndarrays(model), strict=True))


@dataclass(frozen=True)
class Update:
    """One client's reply: its number, its training examples, its model and its method's `reply`.

    The properties raise `RunError` unless the rule sets `needs_losses` or `needs_accuracies`.
    """

    client: int
    size: int
    weights: Mapping[str, NDArray[Any]]
    reply: Payload

    @property
    def loss(self) -> float:
        """F_k, the mean training loss of the model that the client received."""
        return float(self._measured("loss"))

    @property
    def group_sizes(self) -> NDArray[np.int64]:
        """Training examples per group. 0 for a group that is too small to report."""
        return np.asarray(self._measured("group-sizes"))

    @property
    def group_losses(self) -> Floats:
        """That model's mean training loss per group. NaN where none was reported."""
        return self._per_example("group-loss-sums")

    @property
    def group_accuracies(self) -> Floats:
        """That model's training accuracy per group. NaN where none was reported."""
        return self._per_example("group-correct")

    def _per_example(self, sums: str) -> Floats:
        counts = self._measured("group-counts")
        return np.asarray(self._measured(sums) / np.where(counts > 0, counts, np.nan))

    def _measured(self, name: str) -> Any:
        if name not in self.reply:
            need = "needs_accuracies" if name == "group-correct" else "needs_losses"
            raise RunError(f"the server rule reads statistics, so it must set {need} = True.")
        return self.reply[name]


class FedAvg(Strategy):
    """w <- sum_k p_k w_k over the clients that replied, with p_k in proportion to their size.

    A subclass overrides `aggregate`, and perhaps `instruct`. All that it remembers between rounds
    belongs in `state`, and numbers for this round's row of `rounds.csv` in `logged`. It finds the
    global `model`, the `round`, and each client's share of the data in `shares`.

    Example:
        class Unweighted(FedAvg):
            def aggregate(self, updates):
                return self.average(updates, [1] * len(updates))
    """

    Options: ClassVar[Any] = NoOptions
    """A pydantic model, whose fields become settings."""
    needs_losses: ClassVar[bool] = False
    needs_accuracies: ClassVar[bool] = False
    needs_sgd: ClassVar[bool] = False
    takes_server_momentum: ClassVar[bool] = True
    """False for a rule with momentum of its own."""
    takes_site_weights: ClassVar[bool] = True
    """False for a rule that ignores `update.size`."""
    needs_only_sums: ClassVar[bool] = False
    """Declares that `aggregate` reads the models only through their mean by `summed_weights`.
    Secure aggregation refuses a class that overrides `aggregate` without it."""
    weighs_by_replies: ClassVar[bool] = False
    """Whether `summed_weights` reads this round's statistics, which then take an exchange first."""
    needs_lengths: ClassVar[bool] = False
    """Whether the rule calls `squared_length`, which sites then send beside a secure sum."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.settings = setup.settings
        self.shares: Floats = setup.sizes / setup.sizes.sum()
        self.model = setup.initial_model
        self.round = 0
        self.state: dict[str, NDArray[Any]] = {}
        self.logged: dict[str, Scalar] = {}

    @cached_property
    def options(self) -> Any:
        """This run's values of the rule's own `Options`, or else of those of its method."""
        parts = method_classes(self.settings.method).values()
        methods = [part for part in parts if getattr(part, "server_rule", None) is type(self)]
        has_own = Declaration.of(type(self)).keys or not methods
        return options_of(type(self) if has_own else methods[0], self.settings)

    def instruct(self, client: int) -> Payload:
        """Return what a client gets beside the model. Its hooks find it in `turn.received`."""
        return {}

    def aggregate(self, updates: list[Update]) -> Weights:
        """Return the next global model. The updates are in the order of the clients."""
        return self.average(updates, [update.size for update in updates])

    def summed_weights(self, updates: list[Update]) -> ArrayLike:
        """Return how much each client counts in a secure sum, before the updates have models.

        Three rows give the parameters, the buffers and `model_replies` weights of their own. It must
        leave `state` as it is. `aggregate` then gets the weighted mean as every update's model.
        """
        return [update.size for update in updates]

    def average(self, updates: Sequence[Update], weights: ArrayLike) -> Weights:
        """Average the clients' models in float64. Integer buffers take their maximum."""
        shares = np.asarray(weights, dtype=np.float64)
        shares = shares / shares.sum()
        averaged = {}
        for name, current in self.model.items():
            arrays = (update.weights[name] for update in updates)
            if np.issubdtype(current.dtype, np.floating):
                total = sum(s * a.astype(np.float64) for s, a in zip(shares, arrays, strict=True))
            else:
                total = np.max(list(arrays), axis=0)
            averaged[name] = np.asarray(total, dtype=current.dtype)
        return averaged

    def factors(self, updates: Sequence[Update]) -> Floats:
        """Return 1 for each update, unless a part such as LipFed makes its client count as larger."""
        return np.array([update.size / self.setup.sizes[update.client] for update in updates])

    def delta(self, update: Update) -> Floats:
        """Return d_k = w - w_k over the trainable parameters, as one vector."""
        return self._flatten(self.model) - self._flatten(update.weights)

    def squared_length(self, update: Update) -> float:
        """Return |d_k|^2."""
        if self.settings.secure_aggregation:
            return abs(float(update.reply[SQUARED_LENGTH]))
        return float(np.square(self.delta(update)).sum())

    def descend(self, direction: Floats, updates: Sequence[Update]) -> Weights:
        """Return w - direction. Buffers are averaged: a step could make a variance negative."""
        model = self.average(updates, [update.size for update in updates])
        ends = np.cumsum([model[name].size for name in self.setup.trainable])
        pieces = np.split(self._flatten(self.model) - direction, ends[:-1])
        for name, piece in zip(self.setup.trainable, pieces, strict=True):
            model[name] = piece.reshape(model[name].shape).astype(model[name].dtype)
        return model

    def _flatten(self, weights: Mapping[str, NDArray[Any]]) -> Floats:
        arrays = [weights[name].ravel() for name in self.setup.trainable]
        return np.concatenate(arrays, dtype=np.float64)

    # Flower's interface.

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return ndarrays_to_parameters(list(self.setup.initial_model.values()))

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self.round, self.model, self.logged = server_round, self.setup.named(parameters), {}
        if self.setup.settings.schedule != "constant":
            self.settings = scheduled(self.setup.settings, server_round)
        needs = {CROSS_ENTROPY: self.needs_losses, CORRECT: self.needs_accuracies}
        common = asking_for(*(name for name, is_needed in needs.items() if is_needed))
        return [
            (proxy, FitIns(parameters, pack(common | self.instruct(int(proxy.cid)))))
            for proxy in client_manager.all().values()
        ]

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> tuple[Parameters, dict[str, Scalar]]:
        places = {name: place for place, name in enumerate(self.model)}
        updates = [
            Update(
                int(proxy.cid),
                fit.num_examples,
                _ReplyWeights(places, fit.parameters),
                unpack(fit.metrics),
            )
            for proxy, fit in results
        ]
        model = self.aggregate(sorted(updates, key=lambda update: update.client))
        return ndarrays_to_parameters([model[name] for name in self.model]), self.logged

    # The round loop scores the model itself, so that no server rule ever sees a test result.

    def configure_evaluate(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    def aggregate_evaluate(self, *args: Any, **kwargs: Any) -> tuple[None, dict[str, Scalar]]:
        return None, {}

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        return None
