"""Who has to answer: retries, the deadline and the quorum. No client is ever dropped in silence."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

from pydantic import ValidationError

from lipfed_flwr.config.sections import EngineSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Answers, Engine
from lipfed_flwr.core.errors import MachineError, RunError, clients_named
from lipfed_flwr.core.messages import OWN, Cause, Fault, Response
from lipfed_flwr.core.requests import Request
from lipfed_flwr.core.text import duration
from lipfed_flwr.core.types import Scalar

Checked = TypeVar("Checked")
Read = Callable[[int, Response], Checked]
TRAFFIC = _TO_CLIENTS, _FROM_CLIENTS = "bytes_to_clients", "bytes_from_clients"
_BETWEEN_REMINDERS, _SHORT_ROUND = 300, 10  # seconds


class ClientError(RunError):
    """Too few clients answered. The message names those that did not."""


class ClientMachineError(ClientError, MachineError):
    """None of those that did not answer was at fault itself."""


@dataclass
class Attendance:
    _engine: Engine
    _settings: EngineSettings
    _names: list[str]
    _console: Console
    _places: Sequence[int] = ()
    """The number that the engine has for each client, if that is another."""
    first_step: str = "before training"

    def __post_init__(self) -> None:
        self._places = self._places or range(len(self._names))
        self._away: set[int] = set()
        self.traffic: Counter[str] = Counter()
        """The bytes of the requests that were answered, and of their replies."""

    def ask_all(self, request: Request, read: Callable[[Response], Checked]) -> list[Checked]:
        """Put one request before the first round to every client, and need every answer."""
        requests = dict.fromkeys(range(len(self._names)), request)
        return list(self.ask(requests, lambda _, reply: read(reply), None, needs_all=True).values())

    def ask(
        self,
        requests: Mapping[int, Request],
        read: Read[Checked],
        round: int | None,
        needs_all: bool = False,
    ) -> dict[int, Checked]:
        """Return `read(client, reply)` in the clients' order. A reply that it rejects is a fault.

        `round` is None before the first, where opening the data may take any time.
        """
        settings, everyone = self._settings, len(self._names)
        when = f"in round {round}" if round else self.first_step
        quorum = 1 if needs_all else settings.quorum
        may_miss = everyone - max(1, math.ceil(quorum * everyone - 1e-9))
        needed = len(requests) - max(0, may_miss - len(self._away - requests.keys()))
        seconds = settings.round_deadline if round else None
        replies: dict[int, Checked] = {}
        faults: dict[int, Fault] = {}
        pending = list(requests)
        for attempt in range(settings.retries + 1):
            if attempt:
                for client in pending:
                    again = f"Trying again ({attempt} of {settings.retries})."
                    self._console.say(f"{self._described(client, faults[client], when)} {again}")
                self._engine.wait_for([self._places[k] for k in pending], settings.node_wait)
            answers = self._answers({k: requests[k] for k in pending}, seconds)
            title = f"Clients that have answered {when}"
            for client, answer in self._console.progress(
                answers, title, len(pending), _SHORT_ROUND
            ):
                if isinstance(result := self._read(read, client, requests[client], answer), Fault):
                    faults[client] = result
                else:
                    replies[client] = result
                    faults.pop(client, None)
            pending = sorted(client for client, fault in faults.items() if fault.may_pass)
            if len(replies) >= needed:  # then a client that is known to be away costs no waiting
                pending = [client for client in pending if client not in self._away]
            if not pending or len(replies) + len(pending) < needed:
                break
        if len(replies) < needed:
            of_machines = all(f.may_pass or f.cause is Cause.MACHINE for f in faults.values())
            kind = ClientMachineError if of_machines else ClientError
            raise kind(self._explain(faults, when, may_go_on=not needs_all))
        self._note_changes(set(replies), faults, when)
        return dict(sorted(replies.items()))

    def _read(
        self, read: Read[Checked], client: int, asked: Request, reply: Response | Fault
    ) -> Checked | Fault:
        if isinstance(reply, Fault):
            reply.log()
            return reply
        self.traffic[_TO_CLIENTS] += _bytes_in(asked.tensors, asked.payload)
        self.traffic[_FROM_CLIENTS] += _bytes_in(reply.tensors, reply.metrics)
        try:
            return read(client, reply)
        except KeyError as error:
            reason = f"it lacks {error}"
        except ValidationError as error:
            reason = "{loc}: {msg}".format_map(error.errors()[0])
        except (TypeError, ValueError, EOFError) as error:
            reason = str(error).partition("\n")[0]
        return Fault(Cause.REJECTED, f"its reply is impossible: {reason.rstrip('.')}.")

    def _answers(self, requests: Mapping[int, Request], seconds: float | None) -> Answers:
        """Ask once. A long wait says from time to time for whom."""
        waiting, start, is_over = set(requests), monotonic(), threading.Event()

        def remind() -> None:
            while not is_over.wait(_BETWEEN_REMINDERS):
                names = clients_named(self._names[client] for client in sorted(waiting.copy()))
                self._console.say(f"Waiting for {names} ({duration(monotonic() - start)} so far)")

        threading.Thread(target=remind, daemon=True).start()
        clients = {self._places[client]: client for client in requests}
        sent = {place: requests[client] for place, client in clients.items()}
        try:
            for place, answer in self._engine.ask(sent, seconds):
                waiting.discard(clients[place])
                yield clients[place], answer
        finally:
            is_over.set()

    def _note_changes(self, present: set[int], faults: dict[int, Fault], when: str) -> None:
        for client in sorted(present & self._away):
            self._console.say(f"Client {self._names[client]} is back {when}.")
        for client in sorted(faults.keys() - self._away):
            described = self._described(client, faults[client], when)
            self._console.warn(f"{described} The run went on without it (quorum).")
        self._away = self._away - present | faults.keys()

    def _described(self, client: int, fault: Fault, when: str) -> str:
        verb = {Cause.REFUSED: "refused", Cause.REJECTED: "was rejected"}.get(fault.cause, "failed")
        return f"Client {self._names[client]} {verb} {when}: {fault.reason}"

    def _explain(self, faults: dict[int, Fault], when: str, may_go_on: bool) -> str:
        first, *others = sorted(faults, key=lambda client: (faults[client].may_pass, client))
        message = self._described(first, faults[first], when)
        if others:
            names = clients_named(self._names[client] for client in others)
            message = f"{message.removesuffix('.')}. Also without a usable reply: {names}."
        if may_go_on and faults[first].may_pass:
            message += " To go on without a lost client, resume with a lower quorum."
        return message


def _bytes_in(tensors: Sequence[bytes], entries: Mapping[str, Scalar]) -> int:
    """Count the model and the method's entries. The size of the scores could tell hidden counts."""
    own = (value for key, value in entries.items() if not key.startswith(OWN))
    return sum(map(len, tensors)) + sum(len(v) if isinstance(v, bytes) else 8 for v in own)
