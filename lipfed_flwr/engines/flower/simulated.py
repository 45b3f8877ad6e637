"""The nodes of a simulation. Any of them serves any client, so a few do for thousands."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from lipfed_flwr.core.engine import Answers
from lipfed_flwr.core.errors import OUT_OF_MEMORY_ADVICE
from lipfed_flwr.core.messages import Fault, WorkerDiedError
from lipfed_flwr.core.requests import Request
from lipfed_flwr.engines.flower.link import Address, Link

MAX_NODES = 64  # every node's poll scans all stored messages


class SimulatedEngine:
    is_simulated, has_workers = True, True

    def __init__(self, link: Link) -> None:
        self._link = replace(link, poll_seconds=0.02, is_simulated=True)

    def ask(self, requests: Mapping[int, Request], seconds: float | None) -> Answers:
        nodes = self._link.online()[:MAX_NODES]

        def idle_node(client: int, busy: set[Address]) -> Address | None:
            if not nodes:  # Flower is still registering them
                nodes.extend(self._link.online()[:MAX_NODES])
            return next((node for node in nodes if node not in busy), None)

        for client, answer in self._link.exchange(requests, idle_node, seconds):
            # A late worker cannot be stopped or told apart from a hung one, so it counts as dead.
            if isinstance(answer, Fault) and answer.may_pass:
                answer.log()
                raise WorkerDiedError(
                    f"a Ray worker failed: {answer.reason} {OUT_OF_MEMORY_ADVICE}"
                )
            yield client, answer

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        pass
