"""The one round loop. It drives any Strategy, with one exchange a round."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core import messages as keys
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.messages import Engine, Kind, Request, Response
from lipfed_flwr.core.payload import pack, to_bytes
from lipfed_flwr.core.site_model import SiteReport
from lipfed_flwr.core.types import Payload, Scalar, Weights
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.methods.composition import sharing_of
from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.server.attendance import Attendance
from lipfed_flwr.server.closing import ClosingExchanges
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.replies import Reply, read_fit, read_properties, read_scores
from lipfed_flwr.server.spool import Spool
from lipfed_flwr.server.strategy import StrategyRunner
from lipfed_flwr.storage.checkpoints import Progress
from lipfed_flwr.training.class_weights import balanced_weights


@dataclass(frozen=True)
class Scores:
    """Of the model after `round`. A missing client has counts of zero."""

    round: int
    evidence: Evidence
    predicted: np.ndarray
    """How often each label was predicted, over all clients."""
    missing: list[int]
    spent: dict[int, float]
    sites: dict[int, SiteReport]

    @property
    def counts(self) -> SubgroupCounts:
        return self.evidence.counts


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
    """Asks the clients for their properties when it is built. Iterating over it trains the rounds."""

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        run: RunDescription,
        console: Console,
        start: Progress | None = None,
    ) -> None:
        self._settings, self._description = plan.settings, run.model_dump_json()
        self._shares_nothing = sharing_of(plan.settings.method) == "nothing"
        self._clients = range(len(plan.task.clients))
        self._last_turns = np.zeros(len(self._clients), dtype=np.int64)
        self._attendance = Attendance(engine, plan.settings, plan.task.clients, console)
        self.properties = self._attendance.ask(
            {
                client: Request(Kind.GET_PROPERTIES, self._header(client))
                for client in self._clients
            },
            lambda _, response: read_properties(response, plan.task),
            round=None,
            needs_all=start is None or engine.is_simulated,
        )
        sizes = [properties["group-sizes"] for properties in self.properties.values()]
        self.setup = plan.setup(start.group_sizes if start else np.stack(sizes))
        self.runner = StrategyRunner(self.setup)
        self.round, self.model = 0, self.runner.initial_model()
        if start and self.runner.is_restorable:
            self.round, self.model, self._last_turns = start.round, start.model, start.last_turns
            self.runner.restore(start.strategy_states)

    @property
    def progress(self) -> Progress:
        states, turns = self.runner.states(), self._last_turns.copy()
        return Progress(self.round, self.model, states, self.setup.group_sizes, turns)

    def __iter__(self) -> Iterator[RoundResult]:
        while self.round < self._settings.rounds:
            yield self._next_round()

    def score(self) -> Scores:
        """Score the current model in an exchange of its own."""
        return self._score({client: {} for client in self._clients})

    def close(self) -> tuple[Scores, float | None]:
        """Hold the closing exchanges. Return the last scores, and the global model's threshold."""

        def send(
            payloads: Mapping[int, Payload], read: Callable[[int, Response], Payload]
        ) -> dict[int, Payload]:
            common = {keys.ROUND: self.round + 1} | self._class_weights()
            requests = self._with_model({k: own | common for k, own in payloads.items()})
            return self._attendance.ask(self._addressed(requests), read, self.round)

        closing = ClosingExchanges(self.setup, send)
        closing.run()
        final = {k: closing.position(k) | {keys.IN_FULL: True} for k in self._clients}
        return self._score(final), closing.threshold

    def _score(self, payloads: Mapping[int, Payload]) -> Scores:
        return self._scores(self._ask(self._with_model(payloads), self.round))

    def _with_model(self, payloads: Mapping[int, Payload]) -> dict[int, Request]:
        model = [to_bytes(array) for array in self.model.values()]
        return {k: Request(Kind.EVALUATE, pack(own), model) for k, own in payloads.items()}

    def _next_round(self) -> RoundResult:
        start, round = time.monotonic(), self.round + 1
        current = [to_bytes(array) for array in self.model.values()]
        fits = self.runner.requests(round, current)
        is_due = self.round > 0 and self.round % self._settings.evaluate_every == 0
        # Clients can score the model as they receive it, unless the Strategy sends them another.
        scores_on_receipt = is_due and all(fit.tensors == current for fit in fits.values())
        scores = self.score() if is_due and not scores_on_receipt else None

        turn = {keys.ROUND: round, keys.SCORE: scores_on_receipt} | pack(self._class_weights())
        requests = {client: fit.with_config(turn) for client, fit in fits.items()}
        if scores_on_receipt:
            idle = (client for client in self._clients if client not in fits)
            requests |= dict.fromkeys(idle, Request(Kind.EVALUATE, {}, current))
        replies = self._ask(requests, round)
        scores = self._scores(replies) if scores_on_receipt else scores

        trained = {client: reply.fit for client, reply in replies.items() if reply.fit}
        missing = [client for client in sorted(fits) if client not in trained]
        logged: dict[str, Scalar] = {}
        # If only absent clients were drawn, the model stays.
        if (trained or not missing) and not self._shares_nothing:
            self.model, logged = self.runner.aggregate(round, trained)
        self.round = round
        for client in trained:
            self._last_turns[client] = round if replies[client].keeps_state else 0
        return RoundResult(round, time.monotonic() - start, self.model, logged, missing, scores)

    def _ask(self, requests: Mapping[int, Request], round: int) -> dict[int, Reply]:
        spool = Spool()

        def read(client: int, response: Response) -> Reply:
            if requests[client].kind is Kind.EVALUATE:
                return read_scores(response, self.setup)
            response.tensors = spool.keep(response.tensors)
            return read_fit(response, requests[client], client, self.setup)

        return self._attendance.ask(self._addressed(requests), read, round)

    def _addressed(self, requests: Mapping[int, Request]) -> dict[int, Request]:
        return {k: request.with_config(self._header(k)) for k, request in requests.items()}

    def _scores(self, replies: dict[int, Reply]) -> Scores:
        settings, layout = self._settings, layout_of(self.setup.task, self._settings.positive)
        scores = {client: reply.scores for client, reply in replies.items() if reply.scores}
        tally = Tally.of_clients({k: each[0] for k, each in scores.items()}, len(self._clients))
        return Scores(
            self.round,
            Evidence(layout, tally, settings.min_subgroup_size, settings.hide_below),
            np.sum([predicted for _, predicted in scores.values()], axis=0),
            missing=[client for client in self._clients if client not in replies],
            spent={k: reply.spent for k, reply in replies.items() if reply.spent is not None},
            sites={k: reply.site for k, reply in replies.items() if reply.site},
        )

    def _class_weights(self) -> Payload:
        if self._settings.class_weight == "none" or self._shares_nothing:
            return {}
        budget = Budget.of(self._settings)  # noise can take a rare label's count to almost 0
        least, labels = budget.min_count if budget else 1, len(self.setup.task.labels)
        # Labels are balanced in the mix that is trained on, where a site may count as less or more.
        sizes = self.setup.group_sizes
        counted = sizes * (self.setup.sizes / sizes.sum(axis=1))[:, None]
        return {keys.CLASS_WEIGHTS: balanced_weights(counted, labels, least)}

    def _header(self, client: int) -> dict[str, Scalar]:
        last_turn = int(self._last_turns[client])
        return {keys.DESCRIPTION: self._description, keys.CLIENT: client, keys.LAST_TURN: last_turn}
