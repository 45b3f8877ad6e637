"""Running any Flower Strategy on the clients' replies, and saving what it remembers."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from flwr.common import Code, FitIns, FitRes, Parameters, Status, parameters_to_ndarrays
from flwr.server.client_manager import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.criterion import Criterion

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.payload import asked_in, to_bytes
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.types import Floats, Payload, Scalar, Weights
from lipfed_flwr.methods.composition import build_strategy, sharing_of
from lipfed_flwr.methods.exact.strategy import Newton
from lipfed_flwr.methods.fedavg import FedAvg, Setup, Update
from lipfed_flwr.methods.wrapper import Strategy, StrategyWrapper
from lipfed_flwr.privacy.replies import Trained
from lipfed_flwr.training.weights import all_finite

_NUMPY = "numpy.ndarray"


class StrategyRunner:
    def __init__(self, setup: Setup) -> None:
        self._setup, self.strategy = setup, build_strategy(setup)
        self._layers: list[Any] = [self.strategy]
        while isinstance(self._layers[-1], StrategyWrapper):
            self._layers.append(self._layers[-1].strategy)
        # Flower's own Strategy classes keep their state anywhere, so theirs cannot be saved.
        self.is_restorable = isinstance(self._layers[-1], FedAvg)
        self.weighs_by_replies = getattr(self._layers[-1], "weighs_by_replies", False)
        self.exact = self._layers[-1] if isinstance(self._layers[-1], Newton) else None

    def initial_model(self) -> Weights:
        own = self.strategy.initialize_parameters(_Participants(self._setup, 0))
        return self._checked(own) if own else self._setup.initial_model

    def requests(self, round: int, model: Sequence[bytes]) -> dict[int, FitIns]:
        offered = Parameters(list(model), _NUMPY)
        chosen = self.strategy.configure_fit(round, offered, _Participants(self._setup, round))
        return {int(proxy.cid): fit for proxy, fit in chosen}

    def summed_weights(self, round: int, replies: Mapping[int, Payload]) -> Floats:
        """Return these clients' three rows of weights in a secure sum, once they have requests."""
        *wrappers, rule = self._layers
        sizes = {str(client): int(self._setup.sizes[client]) for client in replies}
        for wrapper in wrappers:
            sizes = wrapper._counted_sizes(round, sizes) or sizes
        updates = [Update(k, sizes[str(k)], {}, reply) for k, reply in replies.items()]
        weights = rule.summed_weights(updates) if isinstance(rule, FedAvg) else [*sizes.values()]
        return np.broadcast_to(np.asarray(weights, dtype=np.float64), (3, len(replies)))

    def aggregate(
        self, round: int, replies: Mapping[int, Trained], missing: Sequence[int] = ()
    ) -> tuple[Weights, dict[str, Scalar]]:
        """Return the next model, and the numbers to log."""
        results: list[tuple[ClientProxy, FitRes]] = []
        for client, reply in replies.items():
            model = Parameters(cast(list[bytes], reply.model), _NUMPY)
            size = int(self._setup.sizes[client])
            fit = FitRes(Status(Code.OK, "Success"), model, size, reply.payload)
            results.append((_Handle(client), fit))
        failures: list[Any] = [RunError(f"Client {client} is missing.") for client in missing]
        aggregated, logged = self.strategy.aggregate_fit(round, results, failures)
        if aggregated is None:
            cause = ", since not all of its clients replied" if missing else ""
            raise RunError(f"the server rule gave no model{cause}.")
        return self._checked(aggregated), logged

    def states(self) -> list[Weights]:
        """Return the `state` of each Strategy, from the outermost wrapper to the server rule."""
        layers = self._layers if self.is_restorable else []
        states = [{name: np.asarray(v) for name, v in layer.state.items()} for layer in layers]
        if bad := [n for state in states for n, v in state.items() if v.dtype.kind not in "biuf"]:
            raise RunError(f"the server rule's state['{bad[0]}'] must be an array of numbers.")
        return states

    def restore(self, states: list[Weights]) -> None:
        for layer, state in zip(self._layers, states, strict=True):
            layer.state = layer.state | state  # a later release may have added keys

    def _checked(self, parameters: Parameters) -> Weights:
        arrays, known = parameters_to_ndarrays(parameters), self._setup.initial_model
        if [array.shape for array in arrays] != [array.shape for array in known.values()]:
            raise RunError("the server rule gave a model of another shape.")
        model = {name: a.astype(known[name].dtype) for name, a in zip(known, arrays, strict=True)}
        if not all_finite(model.values()):
            raise RunError("the server rule gave a model that is not finite.")
        return model


def first_config(strategy: Strategy, setup: Setup) -> dict[str, Scalar]:
    """Return all that a spare Strategy would send beside the model in round one."""
    first = Parameters([to_bytes(array) for array in setup.initial_model.values()], _NUMPY)
    strategy.initialize_parameters(_Participants(setup, 0))
    chosen = strategy.configure_fit(1, first, _Participants(setup, 1))
    return {name: value for _, fit in chosen for name, value in fit.config.items()}


def statistics_asked_for(setup: Setup) -> set[str]:
    return asked_in(first_config(build_strategy(setup), setup))


class _Handle(ClientProxy):
    """What a Strategy gets for a client. Its `cid` is the client's number."""

    def __init__(self, client: int) -> None:
        super().__init__(str(client))
        self.node_id = client

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise RunError(
            "a Strategy cannot call a client itself. Send what it needs in configure_fit."
        )

    get_properties = get_parameters = fit = evaluate = reconnect = _refuse


class _Participants(SimpleClientManager):
    """A share `fraction-fit` of the clients. Unlike its base it never waits, and is repeatable."""

    def __init__(self, setup: Setup, round: int) -> None:
        super().__init__()
        self._generator = stream(setup.settings.seed, "participants", round)
        order = self._generator.permutation(len(setup.task.clients))
        chosen = sorted(order[: setup.clients_per_round].tolist())
        if sharing_of(setup.settings.method) == "rows":
            chosen = [0]  # it trains for all
        self.clients = {str(client): _Handle(client) for client in chosen}

    def wait_for(self, num_clients: int, timeout: int = 0) -> bool:
        return len(self) >= num_clients

    def sample(
        self,
        num_clients: int,
        min_num_clients: int | None = None,
        criterion: Criterion | None = None,
    ) -> list[ClientProxy]:
        fitting = [p for p in self.clients.values() if criterion is None or criterion.select(p)]
        return [fitting[i] for i in sorted(self._generator.permutation(len(fitting))[:num_clients])]
