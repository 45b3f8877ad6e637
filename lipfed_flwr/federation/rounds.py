"""The one round loop. It drives any Strategy, and never goes on without a client."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.common import (
    EvaluateIns,
    GetPropertiesIns,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.criterion import Criterion

from lipfed_flwr.errors import RunError
from lipfed_flwr.fairness.metrics import SubgroupCounts
from lipfed_flwr.federation.client import ROUND, SETTINGS, TASK
from lipfed_flwr.federation.nodes import Nodes
from lipfed_flwr.federation.plan import Plan
from lipfed_flwr.methods.composition import build_strategy
from lipfed_flwr.randomness import stream
from lipfed_flwr.strategies.wire import unpack
from lipfed_flwr.training.hooks import Payload
from lipfed_flwr.training.weights import Weights, all_finite


@dataclass(frozen=True)
class Scores:
    counts: SubgroupCounts
    predicted: np.ndarray
    """How often each label was predicted, over all clients."""


@dataclass(frozen=True)
class RoundResult:
    round: int
    seconds: float
    model: Weights
    logged: dict[str, Scalar]
    scores: Scores | None


class _Participants(SimpleClientManager):
    """One round's clients. Unlike its base, it never waits, and it samples repeatably."""

    def __init__(self, proxies: list[ClientProxy], generator: np.random.Generator) -> None:
        super().__init__()
        self.clients = {proxy.cid: proxy for proxy in proxies}
        self._generator = generator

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


class RoundLoop:
    """Greets the clients when it is built. Iterating over it trains, and yields each round."""

    def __init__(self, nodes: Nodes, plan: Plan) -> None:
        self._nodes, self._settings = nodes, plan.settings
        self._clients = range(len(plan.task.clients))
        self._run: dict[str, Scalar] = {
            SETTINGS: plan.settings.model_dump_json(),
            TASK: plan.task.model_dump_json(),
        }
        replies = nodes.ask(dict.fromkeys(self._clients, GetPropertiesIns(self._run)))
        self.greetings: list[Payload] = [unpack(reply.properties) for reply in replies.values()]
        setup = plan.setup(np.stack([greeting["group-sizes"] for greeting in self.greetings]))
        self.strategy = build_strategy(setup)
        self._model = setup.initial_model

    def __iter__(self) -> Iterator[RoundResult]:
        settings = self._settings
        if initial := self.strategy.initialize_parameters(self._participants(0)):
            self._model = self._checked(initial)
        for round in range(1, settings.rounds + 1):
            start = time.monotonic()
            logged = self._fit(round)
            is_scored = round % settings.evaluate_every == 0 or round == settings.rounds
            scores = self._evaluate() if is_scored else None
            yield RoundResult(round, time.monotonic() - start, self._model, logged, scores)

    def _participants(self, round: int) -> _Participants:
        generator = stream(self._settings.seed, "participants", round)
        number = max(1, int(self._settings.fraction_fit * len(self._clients) + 0.5))
        chosen = sorted(generator.permutation(len(self._clients))[:number].tolist())
        return _Participants([self._nodes.proxy(client) for client in chosen], generator)

    def _parameters(self) -> Parameters:
        return ndarrays_to_parameters(list(self._model.values()))

    def _fit(self, round: int) -> dict[str, Scalar]:
        requests = self.strategy.configure_fit(round, self._parameters(), self._participants(round))
        replies = self._nodes.ask(
            {
                int(proxy.cid): replace(request, config=request.config | self._run | {ROUND: round})
                for proxy, request in requests
            }
        )
        results = [(self._nodes.proxy(client), reply) for client, reply in replies.items()]
        parameters, logged = self.strategy.aggregate_fit(round, results, [])
        if parameters is None:
            raise RunError("the server rule gave no model.")
        self._model = self._checked(parameters)
        return logged

    def _checked(self, parameters: Parameters) -> Weights:
        arrays = parameters_to_ndarrays(parameters)
        if [array.shape for array in arrays] != [array.shape for array in self._model.values()]:
            raise RunError("the server rule gave a model of another shape.")
        model = {
            name: array.astype(old.dtype)
            for (name, old), array in zip(self._model.items(), arrays, strict=True)
        }
        if not all_finite(model.values()):
            raise RunError("the server rule gave a model that is not finite.")
        return model

    def _evaluate(self) -> Scores:
        request = EvaluateIns(self._parameters(), self._run)
        replies = self._nodes.ask(dict.fromkeys(self._clients, request))
        reports = [unpack(reply.metrics) for reply in replies.values()]

        def stacked(name: str) -> Any:
            return np.stack([report[name] for report in reports])

        counts = SubgroupCounts(
            stacked("count"), stacked("correct"), self._settings.min_subgroup_size
        )
        return Scores(counts, stacked("predicted").sum(axis=0))
