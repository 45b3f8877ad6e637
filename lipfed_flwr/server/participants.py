"""The clients that a Strategy may choose from in one round."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from flwr.common import FitIns, ndarrays_to_parameters
from flwr.server.client_manager import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.criterion import Criterion

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.payload import asked_in
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.methods.composition import build_strategy
from lipfed_flwr.methods.fedavg import Setup


class Participants(SimpleClientManager):
    """A share `fraction-fit` of the clients. Unlike its base it never waits, and is repeatable."""

    def __init__(
        self, proxy: Callable[[int], ClientProxy], num_clients: int, settings: Settings, round: int
    ) -> None:
        super().__init__()
        self._generator = stream(settings.seed, "participants", round)
        number = max(1, int(settings.fraction_fit * num_clients + 0.5))
        chosen = sorted(self._generator.permutation(num_clients)[:number].tolist())
        self.clients = {str(client): proxy(client) for client in chosen}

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


def first_requests(setup: Setup) -> list[FitIns]:
    """Return what the method would send in round one, from a spare copy of its Strategy."""

    def stand_in(client: int) -> Any:
        return SimpleNamespace(cid=str(client))

    participants = Participants(stand_in, len(setup.task.clients), setup.settings, 1)
    model = ndarrays_to_parameters(list(setup.initial_model.values()))
    return [request for _, request in build_strategy(setup).configure_fit(1, model, participants)]


def statistics_asked_for(setup: Setup) -> set[str]:
    return {name for request in first_requests(setup) for name in asked_in(request.config)}
