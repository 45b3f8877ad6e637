"""Requests and replies over Flower's Grid. Flower's semi-internal modules are used only here."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from textwrap import indent
from typing import Any

from flwr.app import Error, Message, MessageType, RecordDict
from flwr.common import EvaluateIns, FitIns, GetPropertiesIns, MessageTypeLegacy
from flwr.compat.common import recorddict_compat as compat
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import Grid

from lipfed_flwr.config.run_description import CLIENT_RAISED, CLIENT_REFUSED, TRACEBACK, Hello
from lipfed_flwr.core.messages import Cause, Fault, Request

_SECONDS_BETWEEN_ROLL_CALLS = 2
_LONGEST_LIFE = 30 * 24 * 3600  # by default Flower drops a message after 12 hours

_CODECS: dict[type, tuple[str, Callable[..., RecordDict], Callable[..., Any]]] = {
    type(None): (
        MessageType.QUERY,
        lambda request: RecordDict(),
        lambda content: Hello.model_validate_json(content["hello"]["json"]),
    ),
    GetPropertiesIns: (
        MessageTypeLegacy.GET_PROPERTIES,
        compat.getpropertiesins_to_recorddict,
        compat.recorddict_to_getpropertiesres,
    ),
    FitIns: (
        MessageType.TRAIN,
        lambda request: compat.fitins_to_recorddict(request, keep_input=True),
        lambda content: compat.recorddict_to_fitres(content, keep_input=False),
    ),
    EvaluateIns: (
        MessageType.EVALUATE,
        lambda request: compat.evaluateins_to_recorddict(request, keep_input=True),
        compat.recorddict_to_evaluateres,
    ),
}


@dataclass(frozen=True)
class Address:
    """One life of a node. With authentication a restarted node keeps its id, but not its messages."""

    node_id: int
    started: str


@dataclass(frozen=True)
class Link:
    grid: Grid
    poll_seconds: float = 0.1

    def online(self) -> list[Address]:
        nodes = sorted(self.grid.get_nodes(), key=lambda node: node.node_id)
        return [Address(node.node_id, node.last_activated_at) for node in nodes]

    def proxy(self, client: int, node_id: int) -> ClientProxy:
        proxy = GridClientProxy(node_id, self.grid, self.grid.run.run_id)
        proxy.cid = str(client)
        return proxy

    def hellos(self, nodes: list[Address], seconds: float) -> dict[Address, Hello | Fault]:
        answers = self.exchange(dict.fromkeys(range(len(nodes))), lambda i, _: nodes[i], seconds)
        return {nodes[index]: answer for index, answer in answers}

    def exchange(
        self,
        requests: Mapping[int, Request | None],
        address_for: Callable[[int, set[Address]], Address | None],
        seconds: float | None,
    ) -> Iterator[tuple[int, Any]]:
        """Yield a reply or a `Fault` for each key. A request of None asks for a node's hello.

        `address_for(key, busy)` says where a request goes, or None if it has to wait.
        """
        deadline = time.monotonic() + (seconds or math.inf)
        next_roll_call = time.monotonic() + _SECONDS_BETWEEN_ROLL_CALLS
        unsent = list(reversed(list(requests)))
        in_flight: dict[str, tuple[int, Address]] = {}
        while (unsent or in_flight) and time.monotonic() < deadline:
            busy = {address for _, address in in_flight.values()}
            while unsent and (address := address_for(unsent[-1], busy)):
                key = unsent.pop()
                if message_id := self._send(requests[key], address, seconds):
                    in_flight[message_id] = key, address
                    busy.add(address)
                else:
                    yield key, Fault(Cause.LOST, "Flower could not hand it the request.")
            time.sleep(self.poll_seconds)
            # The roll is called before the pull, so that a last reply is not taken for lost.
            gone: set[Address] = set()
            if time.monotonic() > next_roll_call:
                gone = busy - set(self.online())
                next_roll_call = time.monotonic() + _SECONDS_BETWEEN_ROLL_CALLS
            for reply in self.grid.pull_messages(list(in_flight)) if in_flight else ():
                key, _ = in_flight.pop(reply.metadata.reply_to_message_id)
                yield key, _opened(reply, requests[key])
            for message_id, (key, address) in list(in_flight.items()):
                if address in gone:
                    del in_flight[message_id]
                    yield key, Fault(Cause.LOST, "its node went offline.")
        for key in [*(key for key, _ in in_flight.values()), *unsent]:
            yield key, Fault(Cause.LATE, f"it did not reply within {seconds:g} s (round-deadline).")

    def _send(self, request: Request | None, address: Address, seconds: float | None) -> str | None:
        kind, encode, _ = _CODECS[type(request)]
        # A request expires soon after its deadline, so that no node works on one that nobody awaits.
        life = min(seconds + 5, _LONGEST_LIFE) if seconds else _LONGEST_LIFE
        message = Message(encode(request), address.node_id, kind, ttl=life)
        with suppress(StopIteration):
            return next(iter(self.grid.push_messages([message])))
        return None


def _opened(reply: Message, request: Request | None) -> Any:
    if not reply.has_error():
        try:
            return _CODECS[type(request)][2](reply.content)
        except (KeyError, TypeError, ValueError):
            return Fault(Cause.REJECTED, "its reply cannot be read.")
    return fault_from(reply.error)


def fault_from(error: Error) -> Fault:
    reason, _, trace = str(error.reason).partition(TRACEBACK)
    if trace:  # marked, so that it cannot pass for the server's own lines
        logging.getLogger("flwr").error("A client failed:\n%s", indent(trace[-10_000:], "| "))
    if cause := {CLIENT_RAISED: Cause.RAISED, CLIENT_REFUSED: Cause.REFUSED}.get(error.code):
        return Fault(cause, reason)
    # Flower words an exception as <class 'X'>:<'message'>.
    first_sentence = re.split(r"\.\s|\n", reason.rpartition(":<'")[2])[0][:200].rstrip(".")
    return Fault(Cause.LOST, f"its process died, or its node was lost ({first_sentence}).")
