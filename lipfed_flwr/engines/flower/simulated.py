"""The nodes of a simulation. Any of them serves any client, so a few do for thousands."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid

from lipfed_flwr.core.errors import OUT_OF_MEMORY_ADVICE
from lipfed_flwr.core.messages import Fault, Request, WorkerDiedError
from lipfed_flwr.engines.flower.link import Address, Link
from lipfed_flwr.engines.ray.resources import MAX_NODES


class SimulatedNodes:
    is_simulated = True

    def __init__(self, grid: Grid) -> None:
        self._link = Link(grid, poll_seconds=0.02)

    def proxy(self, client: int) -> ClientProxy:
        return self._link.proxy(client, node_id=client)

    def ask(
        self, requests: Mapping[int, Request], seconds: float | None
    ) -> Iterator[tuple[int, Any]]:
        nodes = self._link.online()[:MAX_NODES]

        def idle_node(client: int, busy: set[Address]) -> Address | None:
            if not nodes:  # Flower is still registering them
                nodes.extend(self._link.online()[:MAX_NODES])
            return next((node for node in nodes if node not in busy), None)

        for client, answer in self._link.exchange(requests, idle_node, seconds):
            # A late worker cannot be stopped or told apart from a hung one, so it counts as dead.
            if isinstance(answer, Fault) and answer.may_pass:
                raise WorkerDiedError(
                    f"a Ray worker failed: {answer.reason} {OUT_OF_MEMORY_ADVICE}"
                )
            yield client, answer

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        pass
