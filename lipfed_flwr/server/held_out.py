"""The sites that do not train. They get the final global model, and score it on all their rows."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Answers, Engine
from lipfed_flwr.core.payload import to_bytes
from lipfed_flwr.core.requests import Prepare, Request, Score
from lipfed_flwr.core.types import Payload
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.privacy.replies import Prepared
from lipfed_flwr.server.attendance import Attendance
from lipfed_flwr.server.replies import read_scored
from lipfed_flwr.server.rounds import RoundLoop


class SomeSites:
    """An engine whose client k is the site at `places[k]` of another."""

    def __init__(self, engine: Engine, places: list[int]) -> None:
        self._engine, self._places = engine, places
        self.is_simulated, self.has_workers = engine.is_simulated, engine.has_workers

    def ask(self, requests: Mapping[int, Request], seconds: float | None) -> Answers:
        answers = self._engine.ask({self._places[k]: r for k, r in requests.items()}, seconds)
        return ((self._places.index(place), answer) for place, answer in answers)

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        self._engine.wait_for([self._places[client] for client in clients], seconds)


class HeldOutSites:
    """Deployed nodes check their data when this is built, so that none refuses only after training."""

    def __init__(
        self, engine: Engine, run: RunDescription, loop: RoundLoop, console: Console
    ) -> None:
        settings, task, self._loop = loop.setup.settings, loop.setup.task, loop
        own = SomeSites(engine, task.places[len(task.clients) :])
        self._attendance = Attendance(own, settings, task.held_out, console)
        self._fields: dict[int, Payload] = {
            k: {"description": run.model_dump_json(), "client": len(task.clients) + k}
            for k in range(len(task.held_out))
        }
        if engine.is_simulated:
            return
        first = loop.first_model_for_nodes()
        requests = {k: Prepare(**fields, first_model=first) for k, fields in self._fields.items()}
        for k, reply in self._attendance.ask(requests, lambda _, r: Prepared.read(r), None).items():
            console.warn(*(replace(problem, site=task.held_out[k]) for problem in reply.problems))

    def score(self, threshold: float | None) -> Tally:
        """A site that the quorum lets be absent has counts of zero."""
        loop = self._loop
        model: Payload = {"tensors": [*map(to_bytes, loop.model.values())], "threshold": threshold}
        requests = {
            k: Score(**fields, **model, model_round=loop.round, in_full=True)
            for k, fields in self._fields.items()
        }
        replies = self._attendance.ask(
            requests, lambda _, r: read_scored(r, loop.setup, is_held_out=True), loop.round
        )
        return Tally.of_clients({k: r.tally for k, r in replies.items() if r.tally}, len(requests))
