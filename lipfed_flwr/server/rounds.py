"""The one round loop. It drives any Strategy, with one exchange a round."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Engine
from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.payload import to_bytes
from lipfed_flwr.core.requests import Prepare, Score, Train, Validate
from lipfed_flwr.core.site_model import SiteReport
from lipfed_flwr.core.types import Floats, Indices, Payload, Scalar, Weights
from lipfed_flwr.data.fewest import with_rest
from lipfed_flwr.methods.composition import sharing_of
from lipfed_flwr.methods.recipe import (
    STEPS,
    TO_SCORE,
    balanced_weights,
    planned_steps,
    warning_of_tiny_sites,
)
from lipfed_flwr.metrics.crowd import headline
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.privacy.replies import Prepared, Scored, Trained, Validated
from lipfed_flwr.server.attendance import TRAFFIC, Attendance
from lipfed_flwr.server.closing import ClosingExchanges
from lipfed_flwr.server.first_model import stored_first_model, warn_if_rows_were_seen
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.replies import Reader, read_prepared
from lipfed_flwr.server.secure_sum import ask_for_sum
from lipfed_flwr.server.stacking import StackingEngine
from lipfed_flwr.server.strategy import StrategyRunner
from lipfed_flwr.storage.checkpoints import Best, Checkpoints, Progress
from lipfed_flwr.training.statistics import MIN_SHARED_SIZE
from lipfed_flwr.training.weights import Linear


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
        settings, task = plan.settings, plan.task
        self._settings, self._description = settings, run.model_dump_json()
        self._shares_nothing = sharing_of(settings.method) == "nothing"
        self._clients = range(len(task.clients))
        self.round = 0
        self._last_turns = np.zeros(len(self._clients), dtype=np.int64)
        self._best: Best | None = None
        first, self._frozen = stored_first_model(settings, task, plan.frozen, start)

        prepare = partial(Prepare, description=self._description)
        if self._frozen and not engine.is_simulated:  # simulated clients read the run's folder
            file = Checkpoints(settings.folder).first_model_file
            prepare = partial(prepare, first_model=file.read_bytes())
        places = task.places[: len(task.clients)], task.places[len(task.clients) :]
        self._attendance = Attendance(engine, settings, task.clients, console, places[0])
        self._held_out = Attendance(engine, settings, task.held_out, console, places[1])
        self.properties = self._attendance.ask(
            {client: prepare(client=client) for client in self._clients},
            lambda _, response: read_prepared(response, task),
            round=None,
            needs_all=start is None or engine.is_simulated,
        )
        # Tuning must not see their figures.
        self._apart = range(len(task.held_out) if settings.evaluate_on == "test" else 0)
        if self._apart and not engine.is_simulated:  # so that none refuses only after training
            requests = {k: prepare(client=len(task.clients) + k) for k in self._apart}
            for k, own in self._held_out.ask(requests, lambda _, r: Prepared.read(r), None).items():
                console.warn(*(replace(problem, site=task.held_out[k]) for problem in own.problems))

        sizes = [with_rest(own.group_sizes, own.rest) for own in self.properties.values()]
        plan = replace(plan, frozen=list(self._frozen))
        self.setup = plan.setup(start.group_sizes if start else np.array(sizes), first)
        if settings.start_from and not start:
            warn_if_rows_were_seen(settings, task, console)
        if warning := warning_of_tiny_sites(self.setup):
            console.warn(warning)
        self._steps = planned_steps(self.setup, sharing_of(settings.method))
        trusts = isinstance(engine, StackingEngine) and engine.has_own_stacks
        self._reader = Reader(self.setup, trusts)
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
        return self._scores(self._ask(closing.run(), self.round)), closing.threshold

    def score_held_out(self, threshold: float | None) -> Tally | None:
        """Have those sites score the global model on all their rows. An absent one counts zero."""
        if not self._apart:
            return None
        fields: Payload = self._shared() | {"threshold": threshold, "in_full": True}
        requests = {k: Score(**fields, client=len(self._clients) + k) for k in self._apart}
        replies = self._held_out.ask(requests, Reader(self.setup).of(requests), self.round)
        return Tally.of_clients({k: r.tally for k, r in replies.items() if r.tally}, len(requests))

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
            replies = ask_for_sum(requests, round, self._attendance, self._reader, self.runner)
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
        """Return the validation loss, weighted as the models are, and keep the best model so far."""
        requests = {client: Validate(**common) for client, common in self._common().items()}
        told = self._attendance.ask(requests, lambda _, r: Validated.read(r).loss, self.round)
        losses = np.array([told.get(client) for client in self._clients], float)  # None is NaN
        if not self._best or is_lower(losses, self._best.losses, self.setup.sizes):
            self._best = Best(self.round, self.model, self._last_turns.copy(), losses)
        if not (is_known := ~np.isnan(losses)).any():
            raise RunError(
                f"no site that answered has the {MIN_SHARED_SIZE} validation rows that patience needs, and "
                "as many people among them as hide-below asks. Leave out patience."
            )
        return float(np.average(losses[is_known], weights=self.setup.sizes[is_known]))

    def _ask(self, requests: Mapping[int, Train | Score], round: int) -> dict[int, Scored]:
        return self._attendance.ask(requests, self._reader.of(requests), round)

    def _scores(self, replies: dict[int, Scored]) -> Scores:
        settings, layout = self._settings, self._reader.layout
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

    def _shared(self) -> Payload:
        """Return the fields that every request with the current model has."""
        return {
            "description": self._description,
            "tensors": [to_bytes(array) for array in self.model.values()],
            "model_round": self.round,
            "class_weights": self._class_weights(),
        }

    def _common(self) -> dict[int, Payload]:
        shared, turns = self._shared(), enumerate(self._last_turns.tolist())
        return {client: shared | {"client": client, "last_turn": turn} for client, turn in turns}


def is_lower(losses: Floats, best: Floats, sizes: Indices) -> bool:
    """Only sites that answered in both rounds count, or a hard site's absence would be a gain."""
    return bool(np.nansum(sizes * (losses - best)) < 0)
