"""The one round loop. It drives any Strategy, with one exchange a round."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Engine
from lipfed_flwr.core.messages import Response
from lipfed_flwr.core.payload import to_bytes
from lipfed_flwr.core.requests import Prepare, Score, Train, Validate
from lipfed_flwr.core.site_model import SiteReport
from lipfed_flwr.core.types import Floats, Payload, Scalar, Weights
from lipfed_flwr.data.fewest import with_rest
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.methods.composition import sharing_of
from lipfed_flwr.methods.recipe import STEPS, TO_SCORE, planned_steps, warning_of_tiny_sites
from lipfed_flwr.metrics.crowd import headline
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.privacy.replies import Scored, Trained, Validated
from lipfed_flwr.server.attendance import TRAFFIC, Attendance
from lipfed_flwr.server.closing import ClosingExchanges
from lipfed_flwr.server.first_model import first_model, is_loaded
from lipfed_flwr.server.patience import is_lower, mean_loss
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.replies import read_prepared, read_scored, read_trained
from lipfed_flwr.server.secure_sum import SecureSum
from lipfed_flwr.server.spool import Spool
from lipfed_flwr.server.start_from import warn_if_rows_were_seen
from lipfed_flwr.server.strategy import StrategyRunner
from lipfed_flwr.storage.checkpoints import Best, Checkpoints, Progress
from lipfed_flwr.training.class_weights import balanced_weights
from lipfed_flwr.training.linear import Linear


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

    @cached_property
    def metrics(self) -> dict[str, float]:
        return headline(self.evidence)


@dataclass(frozen=True)
class RoundResult:
    round: int
    seconds: float
    model: Weights
    logged: dict[str, Scalar]
    missing: list[int]
    earlier_scores: Scores | None
    """Clients score a model as they receive it for training, so one round after it was made."""


def _stored_first_model(plan: Plan, start: Progress | None) -> tuple[Weights, Weights]:
    """Return the first model, and its frozen part. What a checkpoint holds goes on being sent."""
    checkpoints, names = Checkpoints(plan.settings.folder), plan.frozen
    if start and names - start.model.keys():
        first = checkpoints.first_model() or {}
        names = [name for name in first if name not in start.model]
    else:
        first, names = first_model(plan.settings, plan.task), [] if start else names
    if names or (is_loaded(plan.settings) and not start):
        checkpoints.save_first_model(first, names)
    return first, {name: first[name] for name in names}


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
        self._best: Best | None = None
        self.round = 0
        self._attendance = Attendance(engine, plan.settings, plan.task.clients, console)
        first, self._frozen = _stored_first_model(plan, start)
        plan = replace(plan, frozen=list(self._frozen))
        sent = None if engine.is_simulated else self.first_model_for_nodes()
        prepare = partial(Prepare, description=self._description, first_model=sent)
        self.properties = self._attendance.ask(
            {client: prepare(client=client) for client in self._clients},
            lambda _, response: read_prepared(response, plan.task),
            round=None,
            needs_all=start is None or engine.is_simulated,
        )
        sizes = [with_rest(own.group_sizes, own.rest) for own in self.properties.values()]
        self.setup = plan.setup(start.group_sizes if start else np.array(sizes), first)
        if plan.settings.start_from and not start:
            warn_if_rows_were_seen(plan.settings, plan.task, console)
        if warning := warning_of_tiny_sites(self.setup):
            console.warn(warning)
        self._steps = planned_steps(self.setup, sharing_of(plan.settings.method))
        self.runner = StrategyRunner(self.setup)
        self.model = self.runner.initial_model()
        if start and self.runner.is_restorable:
            self.round, self.model, self._last_turns = start.round, start.model, start.last_turns
            self.runner.restore(start.strategy_states)
            self._best = start.best

    @property
    def progress(self) -> Progress:
        states, turns = self.runner.states(), self._last_turns.copy()
        return Progress(self.round, self.model, states, self.setup.group_sizes, turns, self._best)

    @property
    def whole_model(self) -> Weights:
        """`model` lacks what is frozen."""
        return Linear(self.model).state_dict if self.runner.exact else self._frozen | self.model

    def first_model_for_nodes(self) -> bytes | None:
        """Simulated clients read it in the run's folder."""
        file = Checkpoints(self._settings.folder).first_model_file
        return file.read_bytes() if self._frozen else None

    def __iter__(self) -> Iterator[RoundResult]:
        while self.round < self._settings.rounds:
            if self._best and self.round - self._best.round == self._settings.patience:
                return
            if self.runner.exact and self.runner.exact.has_converged:
                return
            yield self._next_round()

    def go_back_to_best(self) -> Scores | None:
        """Put the server and the sites where they were after the best round, for `close`.

        If that is not the last round, first score the last, and return its scores.
        """
        if not (best := self._best) or best.round == self.round:
            return None
        scores = self.score()
        self.round, self.model, self._last_turns = best.round, best.model, best.last_turns
        return scores

    def score(self) -> Scores:
        """Score the current model in an exchange of its own."""
        requests = {client: Score(**common) for client, common in self._common().items()}
        return self._scores(self._ask(requests, self.round))

    def close(self) -> tuple[Scores, float | None]:
        """Hold the closing exchanges. Return the last scores, and the global model's threshold."""
        closing = ClosingExchanges(self.setup, self._attendance, self.round, self._common())
        closing.run()
        return self._scores(self._ask(closing.last_scoring(), self.round)), closing.threshold

    def _next_round(self) -> RoundResult:
        start, round, common = time.monotonic(), self.round + 1, self._common()
        current = common[0]["tensors"]
        self._attendance.traffic.clear()
        fits = self.runner.requests(round, current)
        is_due = self.round > 0 and self.round % self._settings.evaluate_every == 0
        is_due = is_due and self._settings.is_tested

        requests: dict[int, Train | Score] = {}
        for client, fit in fits.items():
            payload = fit.config | ({STEPS: self._steps} if self._steps else {})
            if is_due:  # a client may train from another model, as under momentum
                pairs = zip(self.model, current, fit.parameters.tensors, strict=True)
                payload |= {TO_SCORE + name: kept for name, kept, sent in pairs if kept != sent}
            own: Payload = {"tensors": fit.parameters.tensors, "payload": payload}
            best_turn = int(self._best.last_turns[client]) if self._best else 0
            requests[client] = Train(
                **common[client] | own, round=round, score=is_due, best_turn=best_turn
            )
        if is_due:
            requests |= {k: Score(**common[k]) for k in self._clients if k not in fits}
        if self._settings.secure_aggregation and not self._shares_nothing:
            replies = SecureSum(self.setup, self.runner, self._attendance).ask(requests, round)
        else:
            replies = self._ask(requests, round)
        scores = self._scores(replies) if is_due else None

        trained = {client: reply for client, reply in replies.items() if isinstance(reply, Trained)}
        missing = [client for client in sorted(fits) if client not in trained]
        logged: dict[str, Scalar] = {}
        # If only absent clients were drawn, the model stays.
        if (trained or not missing) and not self._shares_nothing:
            self.model, logged = self.runner.aggregate(round, trained, missing)
        self.round = round
        for client in trained:
            self._last_turns[client] = round if trained[client].keeps_state else 0
        if self._settings.patience:
            logged = logged | {"validation_loss": self._validate()}
        logged = logged | {name: self._attendance.traffic[name] for name in TRAFFIC}
        return RoundResult(round, time.monotonic() - start, self.model, logged, missing, scores)

    def _validate(self) -> float:
        """Return the current model's validation loss, and keep the model if it is the best so far."""
        requests = {client: Validate(**common) for client, common in self._common().items()}
        told = self._attendance.ask(requests, lambda _, r: Validated.read(r).loss, self.round)
        losses = np.array([told.get(client) for client in self._clients], float)  # None is NaN
        if not self._best or is_lower(losses, self._best.losses, self.setup.sizes):
            self._best = Best(self.round, self.model, self._last_turns.copy(), losses)
        return mean_loss(losses, self.setup.sizes)

    def _ask(self, requests: Mapping[int, Train | Score], round: int) -> dict[int, Scored]:
        spool = Spool()

        def read(client: int, response: Response) -> Scored:
            if isinstance(request := requests[client], Score):
                return read_scored(response, self.setup)
            response.tensors = spool.keep(response.tensors)
            return read_trained(response, request, self.setup)

        return self._attendance.ask(requests, read, round)

    def _scores(self, replies: dict[int, Scored]) -> Scores:
        settings, layout = self._settings, layout_of(self.setup.task, self._settings.positive)
        tallies = {k: reply.tally for k, reply in replies.items() if reply.tally}
        nothing = Tally(*np.zeros((2, 1, len(layout.groups)), np.int64))
        tally = Tally.of_clients(tallies or {0: nothing}, len(self._clients))
        return Scores(
            self.round,
            Evidence(layout, tally, settings.min_subgroup_size, settings.hide_below),
            np.sum([reply.predicted for reply in replies.values()], axis=0),
            missing=[client for client in self._clients if client not in replies],
            spent={k: reply.spent for k, reply in replies.items() if reply.spent is not None},
            sites={k: reply.site for k, reply in replies.items() if reply.site},
        )

    def _class_weights(self) -> Floats | None:
        if self._settings.class_weight == "none" or self._shares_nothing:
            return None
        budget = Budget.of(self._settings)  # noise can take a rare label's count to almost 0
        least = max(budget.min_count if budget else 1, self._settings.hide_below)
        return balanced_weights(self.setup.counted_group_sizes, len(self.setup.task.labels), least)

    def _common(self) -> dict[int, Payload]:
        """Return, for each client, the fields of a `ModelRequest` with the current model."""
        shared = {
            "description": self._description,
            "tensors": [to_bytes(array) for array in self.model.values()],
            "model_round": self.round,
            "class_weights": self._class_weights(),
        }
        turns = enumerate(self._last_turns.tolist())
        return {client: shared | {"client": client, "last_turn": turn} for client, turn in turns}
