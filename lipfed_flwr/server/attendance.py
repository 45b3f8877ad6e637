"""Who has to answer: retries, the deadline and the quorum. No client is ever dropped in silence."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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
TRAFFIC = _TO_CLIENTS, _FROM_CLIENTS = "bytes_to_clients", "bytes_from_clients"
_SECONDS_BETWEEN_REMINDERS = 300
_SECONDS_OF_A_SHORT_ROUND = 10


class ClientError(RunError):
    """Too few clients answered. The message names those that did not."""


class ClientMachineError(ClientError, MachineError):
    """None of those that did not answer was at fault itself."""


class Attendance:
    def __init__(
        self,
        engine: Engine,
        settings: EngineSettings,
        names: list[str],
        console: Console,
        first_step: str = "before training",
    ) -> None:
        self._engine, self._settings, self._names, self._console = engine, settings, names, console
        self._first_step = first_step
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
        read: Callable[[int, Response], Checked],
        round: int | None,
        needs_all: bool = False,
    ) -> dict[int, Checked]:
        """Return `read(client, reply)` in the clients' order. A reply that it rejects is a fault.

        `round` is None before the first, where opening the data may take any time.
        """
        settings = self._settings
        when = f"in round {round}" if round else self._first_step
        everyone = len(self._names)
        may_miss = (
            0 if needs_all else everyone - max(1, math.ceil(settings.quorum * everyone - 1e-9))
        )
        needed = len(requests) - max(0, may_miss - len(self._away - requests.keys()))
        seconds = settings.round_deadline if round else None
        replies: dict[int, Checked] = {}
        faults: dict[int, Fault] = {}
        pending = list(requests)
        for attempt in range(settings.retries + 1):
            if attempt:
                for client in pending:
                    self._console.say(
                        f"{self._described(client, faults[client], when)} Trying again "
                        f"({attempt} of {settings.retries})."
                    )
                self._engine.wait_for(pending, settings.node_wait)
            for client, answer in self._console.progress(
                self._answers({k: requests[k] for k in pending}, seconds),
                f"Clients that have answered {when}",
                len(pending),
                after=_SECONDS_OF_A_SHORT_ROUND,
            ):
                result = (
                    answer
                    if isinstance(answer, Fault)
                    else self._read(read, client, requests[client], answer)
                )
                if isinstance(result, Fault):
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
        self, read: Callable[[int, Response], Checked], client: int, asked: Request, reply: Response
    ) -> Checked | Fault:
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
        waiting, start, is_over = set(requests), time.monotonic(), threading.Event()

        def remind() -> None:
            while not is_over.wait(_SECONDS_BETWEEN_REMINDERS):
                names = clients_named(self._names[client] for client in sorted(waiting.copy()))
                self._console.say(
                    f"Waiting for {names} ({duration(time.monotonic() - start)} so far)"
                )

        threading.Thread(target=remind, daemon=True).start()
        try:
            for client, answer in self._engine.ask(requests, seconds):
                waiting.discard(client)
                if isinstance(answer, Fault):
                    answer.log()
                yield client, answer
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
            message = message.removesuffix(".")
            message += (
                f". Also without a usable reply: {clients_named(self._names[k] for k in others)}."
            )
        if may_go_on and faults[first].may_pass:
            message += " To go on without a lost client, resume with a lower quorum."
        return message


def _bytes_in(tensors: Sequence[bytes], entries: Mapping[str, Scalar]) -> int:
    """Count the model and the method's entries. The size of the scores could tell hidden counts."""
    own = (value for key, value in entries.items() if not key.startswith(OWN))
    return sum(map(len, tensors)) + sum(len(v) if isinstance(v, bytes) else 8 for v in own)
