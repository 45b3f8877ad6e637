"""A Strategy that hands everything to another one, for subclasses to add to."""

from dataclasses import replace
from typing import Any

from flwr.common import FitIns, FitRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from lipfed_flwr.core.payload import pack, unpack
from lipfed_flwr.core.types import Payload, Weights


class StrategyWrapper(Strategy):
    """A subclass overrides some of the first six methods, which a round calls in this order.

    They name a client by its `cid`. What it remembers between rounds belongs in `state`.
    """

    prefix: str | tuple[()] = ()
    """The entries of a reply that start with this are the wrapper's, and go to `collect` alone."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.state: Weights = {}

    def prepare(self, round: int) -> None:
        """Called before the Strategy inside chooses the round's clients."""

    def sent(self, model: Parameters) -> Parameters:
        """Return the model that the clients start from."""
        return model

    def instruct(self, round: int, clients: list[str]) -> dict[str, Payload]:
        """Return what to add to each client's request."""
        return {client: {} for client in clients}

    def collect(self, round: int, replies: dict[str, Payload]) -> dict[str, Scalar]:
        """Take in the wrapper's part of each reply, and return numbers to log."""
        return {}

    def _counted_sizes(self, round: int, sizes: dict[str, Any]) -> dict[str, Any]:
        """Return the numbers of examples that the Strategy inside should see, if they differ."""
        return {}

    def aggregated(self, model: Parameters, results: list[Any]) -> Parameters:
        """Return the next model, given the one that the Strategy inside made of these results."""
        return model

    # Flower's interface.

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return self.strategy.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self.prepare(server_round)
        requests = self.strategy.configure_fit(server_round, self.sent(parameters), client_manager)
        added = self.instruct(server_round, [proxy.cid for proxy, _ in requests])
        return [(p, replace(r, config=r.config | pack(added[p.cid]))) for p, r in requests]

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        replies, plain = self._separated(results)
        added = self.collect(server_round, replies)
        if sizes := self._counted_sizes(server_round, {p.cid: r.num_examples for p, r in plain}):
            plain = [(p, replace(r, num_examples=sizes[p.cid])) for p, r in plain]
        model, logged = self.strategy.aggregate_fit(server_round, plain, failures)
        return model and self.aggregated(model, plain), logged | added

    # Flower's Message API has the next two as well, with other arguments.
    def configure_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self.strategy.configure_evaluate(*args, **kwargs)

    def aggregate_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self.strategy.aggregate_evaluate(*args, **kwargs)

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        return self.strategy.evaluate(server_round, parameters)

    def _separated(self, results: list[Any]) -> tuple[dict[str, Payload], list[Any]]:
        """Return the wrapper's part of each result, and the results without it."""
        replies, plain = {}, list(results)
        for place, (proxy, result) in enumerate(results):
            own = {k: v for k, v in result.metrics.items() if k.startswith(self.prefix)}
            replies[proxy.cid] = unpack(own)
            if own:
                rest = {k: v for k, v in result.metrics.items() if k not in own}
                plain[place] = proxy, replace(result, metrics=rest)
        return replies, plain
