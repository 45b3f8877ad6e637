"""Requests and replies over Flower's Grid, through its semi-internal modules."""

import math
import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgpack
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import EvaluateIns, FitIns, GetPropertiesIns, Parameters
from flwr.common.constant import ErrorCode
from flwr.compat.common import recorddict_compat as compat
from flwr.serverapp import Grid

from lipfed_flwr.core.engine import Answers
from lipfed_flwr.core.errors import OUT_OF_MEMORY_ADVICE
from lipfed_flwr.core.messages import Cause, Fault, Hello, Kind, Response, WorkerDiedError
from lipfed_flwr.core.requests import Greet, Request

MAX_NODES = 64  # in a simulation, where every node's poll scans all stored messages
_SECONDS_BETWEEN_NODE_CHECKS = 2
_SECONDS_BETWEEN_PROBES = 300
_LONGEST_LIFE = 30 * 24 * 3600  # by default Flower drops a message after 12 hours
_LATE = "it did not reply within {:g} s. If that is to be expected, set a longer round-deadline."
_NOT_SENT = Fault(Cause.LOST, "Flower could not hand it the request.")
_CODES = {Cause.RAISED: 1000, Cause.REFUSED: 1001, Cause.MACHINE: 1002}  # beyond Flower's own
_NUMPY, _PACKED, _MOST_BYTES_IN_A_RECORD = "numpy.ndarray", "packed", 2**20
_RECORDS: dict[str, Any] = {
    kind.__name__: kind for kind in (ArrayRecord, ConfigRecord, MetricRecord)
}
_TRACEBACK = "\n--- traceback ---\n"  # it travels in the reply, as Ray passes logs on too late


class Address(NamedTuple):
    """A node and its last start. With authentication it keeps its id, but loses its messages."""

    node_id: int
    started: str


class Registration(NamedTuple):
    node_id: int
    name: str
    has_left: bool = False


@dataclass(frozen=True)
class Link:
    grid: Grid
    poll_seconds: float = 0.2  # each poll takes a SuperLink's time
    is_simulated: bool = False

    def online(self) -> list[Address]:
        nodes = sorted(self.grid.get_nodes(), key=lambda node: node.node_id)
        return [Address(node.node_id, node.last_activated_at) for node in nodes]

    def registered(self) -> list[Registration]:
        """Return what `flwr supernode list` shows, since a Grid knows only the nodes that are online.

        The list is empty if the SuperLink asks for an account, or is a simulation's.
        """
        # These would slow each message of a node.
        import httpx
        from flwr.proto.control_pb2 import ListNodesRequest
        from flwr.supercore.control import ControlHttpClient
        from flwr.superlink.grid import HttpGrid

        if not isinstance(grid := self.grid, HttpGrid):
            return []
        place = grid._addr, grid._insecure, grid._cert
        with suppress(httpx.HTTPError), ControlHttpClient.from_server_address(*place, []) as it:
            nodes = it.ListNodes(ListNodesRequest()).nodes_info
            return [Registration(n.node_id, n.name, n.status == "unregistered") for n in nodes]
        return []

    def exchange(
        self, requests: Mapping[Address, Request], seconds: Mapping[Address, float]
    ) -> Iterator[tuple[Address, Response | Fault]]:
        """Ask these SuperNodes, and yield each one's response, or a fault once its `seconds` are up.

        From time to time a node that has not replied is sent a hello. It takes its messages in order,
        so if it answers that first, the request was lost. One that is only slow is never taken for that.
        """
        start = checked = probed = time.monotonic()
        waiting, probes = dict[str, Address](), dict[str, Address]()
        for node, request in requests.items():
            if message := self.send(request, node, seconds[node]):
                waiting[message] = node
            else:
                yield node, _NOT_SENT
        while waiting:
            if time.monotonic() > probed + _SECONDS_BETWEEN_PROBES:
                sent = {self.send(Greet(), n, _SECONDS_BETWEEN_PROBES): n for n in waiting.values()}
                probes, probed = {m: node for m, node in sent.items() if m}, time.monotonic()
            time.sleep(self.poll_seconds)
            # The nodes are checked before the pull, so that a last reply is not taken for lost.
            lost: dict[Address, str] = {}
            if time.monotonic() > checked + _SECONDS_BETWEEN_NODE_CHECKS:
                lost = dict.fromkeys(requests.keys() - self.online(), "its node went offline.")
                checked = time.monotonic()
            for node, reply in self.pull(probes):
                if not reply.has_error():  # as Flower answers for a hello that has expired
                    lost.setdefault(node, "the request or its reply was lost on the way.")
            for node, reply in self.pull(waiting):
                yield node, _decoded(reply, requests[node].kind)
            for message, node in list(waiting.items()):
                if node in lost:
                    yield waiting.pop(message), Fault(Cause.LOST, lost[node])
                elif time.monotonic() >= start + seconds[node]:
                    yield waiting.pop(message), Fault(Cause.LATE, _LATE.format(seconds[node]))

    def send(self, request: Request, node: Address, seconds: float) -> str | None:
        """Return the message's id. It expires soon after its deadline, when nobody awaits it."""
        content = _encoded(request) if self.is_simulated else packed(_encoded(request))
        life = min(seconds + 5, _LONGEST_LIFE)
        message = Message(content, node.node_id, request.kind.value, ttl=life)
        return next(iter(self.grid.push_messages([message])), None)

    def pull(self, waiting: dict[str, Address]) -> Iterator[tuple[Address, Message]]:
        """Yield the replies that have come, and take their messages out of `waiting`."""
        for reply in self.grid.pull_messages(list(waiting)) if waiting else ():
            yield waiting.pop(reply.metadata.reply_to_message_id), reply


class SimulatedEngine:
    """Any node of a simulation serves any client, so a few do for thousands."""

    is_simulated, has_workers = True, True

    def __init__(self, link: Link) -> None:
        self._link = replace(link, is_simulated=True)

    def ask(self, requests: Mapping[int, Request], seconds: float | None) -> Answers:
        link, limit, start = self._link, seconds or math.inf, time.monotonic()
        unsent = list(requests)[::-1]
        idle: list[Address] = []
        waiting: dict[str, Address] = {}
        clients: dict[Address, int] = {}
        while unsent or waiting:
            if not clients:  # Flower may still be registering them
                idle = link.online()[:MAX_NODES]
            while unsent and idle:
                node, client = idle.pop(), unsent.pop()
                if not (message := link.send(requests[client], node, limit)):
                    raise _died(_NOT_SENT)
                waiting[message], clients[node] = node, client
            time.sleep(0.02)
            for node, reply in link.pull(waiting):
                answer = _decoded(reply, requests[clients[node]].kind)
                if isinstance(answer, Fault) and answer.may_pass:
                    raise _died(answer)
                idle.append(node)
                yield clients[node], answer
            # A late worker cannot be stopped or told apart from a hung one, so it counts as dead.
            if (unsent or waiting) and time.monotonic() > start + limit:
                raise _died(Fault(Cause.LATE, _LATE.format(limit)))

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        pass


def _died(fault: Fault) -> WorkerDiedError:
    fault.log()
    return WorkerDiedError(f"a Ray worker failed: {fault.reason} {OUT_OF_MEMORY_ADVICE}")


def _encoded(request: Request) -> RecordDict:
    model = Parameters(list(request.tensors), _NUMPY)
    if request.kind is Kind.FIT:
        return compat.fitins_to_recorddict(FitIns(model, request.config), True)
    if request.kind is Kind.EVALUATE:
        return compat.evaluateins_to_recorddict(EvaluateIns(model, request.config), True)
    if request.kind is Kind.GET_PROPERTIES:
        return compat.getpropertiesins_to_recorddict(GetPropertiesIns(request.config))
    return RecordDict()


def packed(content: RecordDict) -> RecordDict:
    """Make one piece of a message, as a SuperLink takes several slow calls for each record and array.

    A hello stays as it is, so that another release can read it.
    """
    if not content or "hello" in content:
        return content
    records = {name: (type(record).__name__, dict(record)) for name, record in content.items()}
    data = msgpack.packb(records, default=lambda a: (a.dtype, a.shape, a.stype, a.data))
    if len(data) <= _MOST_BYTES_IN_A_RECORD:
        return RecordDict({_PACKED: ConfigRecord({"data": data})})
    # Flower uploads only arrays in pieces, and the proxy limits the size of an upload.
    return RecordDict({_PACKED: ArrayRecord({"data": Array("uint8", (len(data),), "bytes", data)})})


def unpacked(content: RecordDict) -> RecordDict:
    if _PACKED not in content:
        return content
    data: Any = content[_PACKED]["data"]
    records = RecordDict()
    for name, (kind, entries) in dict(msgpack.unpackb(getattr(data, "data", data))).items():
        if kind == ArrayRecord.__name__:
            arrays = dict(entries).items()
            entries = {key: Array(t, tuple(shape), s, d) for key, (t, shape, s, d) in arrays}
        records[name] = _RECORDS[kind](entries)
    return records


def _decoded(reply: Message, kind: Kind) -> Response | Fault:
    if reply.has_error():
        return fault_from(reply.error)
    try:
        content = unpacked(reply.content)
        if kind is Kind.FIT:
            fit = compat.recorddict_to_fitres(content, keep_input=False)
            return Response(fit.metrics, fit.parameters.tensors, fit.num_examples)
        if kind is Kind.EVALUATE:
            return Response(compat.recorddict_to_evaluateres(content).metrics)
        if kind is Kind.GET_PROPERTIES:
            return Response(compat.recorddict_to_getpropertiesres(content).properties)
        hello = Hello.model_validate_json(str(content["hello"]["json"]))
        return Response(hello.model_dump())
    except (KeyError, TypeError, ValueError):
        return Fault(Cause.REJECTED, "its reply cannot be read.")


def error_from(fault: Fault) -> Error:
    trace = fault.traceback and _TRACEBACK + fault.traceback
    return Error(_CODES.get(fault.cause, ErrorCode.UNKNOWN), fault.reason + trace)


def fault_from(error: Error) -> Fault:
    reason, _, trace = str(error.reason).partition(_TRACEBACK)
    if cause := {code: cause for cause, code in _CODES.items()}.get(error.code):
        return Fault(cause, reason, trace)
    # Flower writes an exception as <class 'X'>:<'message'>.
    first_sentence = re.split(r"\.\s|\n", reason.rpartition(":<'")[2])[0][:200].rstrip(".")
    return Fault(Cause.LOST, f"its process died, or its node was lost ({first_sentence}).", trace)
