"""The clients that a Strategy may choose from in one round."""

from flwr.server.client_manager import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.criterion import Criterion

from lipfed_flwr.federation.nodes import Nodes
from lipfed_flwr.randomness import stream
from lipfed_flwr.settings import Settings


class Participants(SimpleClientManager):
    """A share `fraction-fit` of the clients. Unlike its base it never waits, and is repeatable."""

    def __init__(self, nodes: Nodes, num_clients: int, settings: Settings, round: int) -> None:
        super().__init__()
        self._generator = stream(settings.seed, "participants", round)
        number = max(1, int(settings.fraction_fit * num_clients + 0.5))
        chosen = sorted(self._generator.permutation(num_clients)[:number].tolist())
        self.clients = {str(client): nodes.proxy(client) for client in chosen}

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
