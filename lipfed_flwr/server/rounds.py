"""The one round loop. It drives any Strategy, with one exchange a round."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.common import (
    EvaluateIns,
    FitIns,
    GetPropertiesIns,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)

from lipfed_flwr.config import run_description as keys
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.messages import Nodes, Request
from lipfed_flwr.core.types import Weights
from lipfed_flwr.methods.composition import build_strategy
from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.server.attendance import Attendance
from lipfed_flwr.server.participants import Participants
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.replies import Reply, open_fit, open_greeting, open_scores
from lipfed_flwr.server.spool import Spool
from lipfed_flwr.server.strategy import is_restorable, restore_states, states_of
from lipfed_flwr.storage.checkpoints import Progress
from lipfed_flwr.training.weights import all_finite


@dataclass(frozen=True)
class Scores:
    """Of the model after `round`. A missing client has counts of zero."""

    round: int
    counts: SubgroupCounts
    predicted: np.ndarray
    """How often each label was predicted, over all clients."""
    missing: list[int]
    spent: dict[int, float]


@dataclass(frozen=True)
class RoundResult:
    round: int
    seconds: float
    model: Weights
    logged: dict[str, Scalar]
    missing: list[int]
    earlier_scores: Scores | None
    """Clients score a model as they receive it for training, so one round after it was made."""


class RoundLoop:
    """Greets the clients when it is built. Iterating over it trains, and yields each round."""

    def __init__(
        self,
        nodes: Nodes,
        plan: Plan,
        brief: keys.RunDescription,
        console: Console,
        start: Progress | None = None,
    ) -> None:
        self._nodes, self._settings, self._brief = nodes, plan.settings, brief.model_dump_json()
        self._names = plan.task.clients
        self._clients = range(len(self._names))
        self._attendance = Attendance(nodes, plan.settings, self._names, console)
        self.greetings = self._attendance.ask(
            {client: GetPropertiesIns(self._header(client)) for client in self._clients},
            lambda _, reply: open_greeting(reply, plan.task),
            round=None,
            needs_all=start is None or nodes.is_simulated,
        )
        sizes = [greeting["group-sizes"] for greeting in self.greetings.values()]
        self.setup = plan.setup(start.group_sizes if start else np.stack(sizes))
        self.strategy = build_strategy(self.setup)
        self.round, self.model = 0, self.setup.initial_model
        self._last_turns = np.zeros(len(self._clients), dtype=np.int64)
        if initial := self.strategy.initialize_parameters(self._participants(0)):
            self.model = self._checked(initial)
        if start and is_restorable(self.strategy):
            self.round, self.model, self._last_turns = start.round, start.model, start.last_turns
            restore_states(self.strategy, start.strategy_states)

    @property
    def progress(self) -> Progress:
        states, turns = states_of(self.strategy), self._last_turns.copy()
        return Progress(self.round, self.model, states, self.setup.group_sizes, turns)

    def __iter__(self) -> Iterator[RoundResult]:
        while self.round < self._settings.rounds:
            yield self._next_round()

    def score(self) -> Scores:
        """Score the current model in an exchange of its own."""
        request = EvaluateIns(self._parameters(), {})
        return self._scores(self._ask(dict.fromkeys(self._clients, request), self.round))

    def _next_round(self) -> RoundResult:
        start, round, current = time.monotonic(), self.round + 1, self._parameters()
        offered = replace(current, tensors=list(current.tensors))  # a Strategy may change its list
        chosen = self.strategy.configure_fit(round, offered, self._participants(round))
        fits = {int(proxy.cid): request for proxy, request in chosen}
        is_due = self.round > 0 and self.round % self._settings.evaluate_every == 0
        rides_along = is_due and all(fit.parameters == current for fit in fits.values())
        scores = self.score() if is_due and not rides_along else None

        requests: dict[int, Request] = {}
        for client, fit in fits.items():
            turn: dict[str, Scalar] = {keys.ROUND: round, keys.SCORE: rides_along}
            turn[keys.LAST_TURN] = int(self._last_turns[client])
            requests[client] = replace(fit, config=fit.config | turn)
        if rides_along:
            idle = (client for client in self._clients if client not in fits)
            requests |= dict.fromkeys(idle, EvaluateIns(current, {}))
        replies = self._ask(requests, round)
        scores = self._scores(replies) if rides_along else scores

        trained = {client: reply.fit for client, reply in replies.items() if reply.fit}
        missing = [client for client in sorted(fits) if client not in trained]
        logged: dict[str, Scalar] = {}
        if trained or not missing:  # if only absent clients were drawn, the model stays
            results = [(self._nodes.proxy(client), fit) for client, fit in trained.items()]
            aggregated, logged = self.strategy.aggregate_fit(round, results, [])
            if aggregated is None:
                raise RunError("the server rule gave no model.")
            self.model = self._checked(aggregated)
        self.round = round
        for client in trained:
            self._last_turns[client] = round * replies[client].keeps_state
        return RoundResult(round, time.monotonic() - start, self.model, logged, missing, scores)

    def _ask(self, requests: Mapping[int, Request], round: int) -> dict[int, Reply]:
        spool = Spool()

        def opened(client: int, answer: Any) -> Reply:
            request = requests[client]
            if not isinstance(request, FitIns):
                return open_scores(answer, self.setup)
            reply = open_fit(answer, request, client, self.setup)
            answer.parameters.tensors = spool.keep(answer.parameters.tensors)
            return reply

        addressed = {k: replace(r, config=r.config | self._header(k)) for k, r in requests.items()}
        return self._attendance.ask(addressed, opened, round)

    def _scores(self, replies: dict[int, Reply]) -> Scores:
        task = self.setup.task
        count, correct = np.zeros((2, len(task.clients), len(task.groups)), dtype=np.int64)
        predicted = np.zeros(len(task.labels), dtype=np.int64)
        for client, reply in replies.items():
            assert reply.scores is not None
            count[client], correct[client] = reply.scores["count"], reply.scores["correct"]
            predicted += reply.scores["predicted"]
        return Scores(
            self.round,
            SubgroupCounts(count, correct, self._settings.min_subgroup_size),
            predicted,
            missing=[client for client in self._clients if client not in replies],
            spent={k: reply.spent for k, reply in replies.items() if reply.spent is not None},
        )

    def _header(self, client: int) -> dict[str, Scalar]:
        return {keys.DESCRIPTION: self._brief, keys.CLIENT: client}

    def _participants(self, round: int) -> Participants:
        return Participants(self._nodes.proxy, len(self._clients), self._settings, round)

    def _parameters(self) -> Parameters:
        return ndarrays_to_parameters(list(self.model.values()))

    def _checked(self, parameters: Parameters) -> Weights:
        arrays = parameters_to_ndarrays(parameters)
        if [array.shape for array in arrays] != [array.shape for array in self.model.values()]:
            raise RunError("the server rule gave a model of another shape.")
        model = {
            name: array.astype(old.dtype)
            for (name, old), array in zip(self.model.items(), arrays, strict=True)
        }
        if not all_finite(model.values()):
            raise RunError("the server rule gave a model that is not finite.")
        return model
