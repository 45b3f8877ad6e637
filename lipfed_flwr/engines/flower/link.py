"""Requests and replies over Flower's Grid, through its semi-internal modules."""

import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.common import EvaluateIns, FitIns, GetPropertiesIns, Parameters
from flwr.common.constant import ErrorCode
from flwr.compat.common import recorddict_compat as compat
from flwr.serverapp import Grid

from lipfed_flwr.core.engine import Answers
from lipfed_flwr.core.messages import Cause, Fault, Hello, Kind, Response
from lipfed_flwr.core.requests import Greet, Request

_SECONDS_BETWEEN_NODE_CHECKS = 2
_SECONDS_BETWEEN_PROBES = 300
_LONGEST_LIFE = 30 * 24 * 3600  # by default Flower drops a message after 12 hours
_FAR_TOO_LONG = (
    "it did not reply within {:.0f} s, far longer than such a request took before. If that is "
    "to be expected, set round-deadline."
)
_CODES = {Cause.RAISED: 1000, Cause.REFUSED: 1001, Cause.MACHINE: 1002}  # beyond Flower's own
_JOINED, _NUMPY = "joined.", "numpy.ndarray"
_CHUNKED, _MOST_BYTES_IN_AN_ENTRY = "chunked.", 4096
_TRACEBACK = "\n--- traceback ---\n"  # it travels in the reply, as Ray passes logs on too late


@dataclass(frozen=True)
class Address:
    """A node and its last start. With authentication it keeps its id, but loses its messages."""

    node_id: int
    started: str


@dataclass(frozen=True)
class Registration:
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
        connection = grid._addr, grid._insecure, grid._cert
        with (
            suppress(httpx.HTTPError),
            ControlHttpClient.from_server_address(*connection, []) as it,
        ):
            nodes = it.ListNodes(ListNodesRequest()).nodes_info
            return [Registration(n.node_id, n.name, n.status == "unregistered") for n in nodes]
        return []

    def hellos(self, nodes: list[Address], seconds: float) -> dict[Address, Hello | Fault]:
        requests = dict.fromkeys(range(len(nodes)), Greet())
        answers = self.exchange(requests, lambda i, _: nodes[i], seconds)
        return {
            nodes[i]: a if isinstance(a, Fault) else Hello.model_validate(a.metrics)
            for i, a in answers
        }

    def exchange(
        self,
        requests: Mapping[int, Request],
        address_for: Callable[[int, set[Address]], Address | None],
        seconds: float | None,
        own_seconds: Mapping[int, float] | None = None,
    ) -> Answers:
        """Yield a response or a fault for each key.

        `address_for(key, busy)` says where a request goes, or None if it has to wait. SuperNodes
        come with `own_seconds`, the deadlines of single keys, and are probed for lost messages.
        """
        start = time.monotonic()
        deadline, limits = start + (seconds or math.inf), own_seconds or {}
        next_check = start + _SECONDS_BETWEEN_NODE_CHECKS
        next_probe = math.inf if own_seconds is None else start + _SECONDS_BETWEEN_PROBES
        unsent = list(reversed(list(requests)))
        in_flight: dict[str, tuple[int, Address]] = {}
        probes: dict[str, Address] = {}
        while (unsent or in_flight) and time.monotonic() < deadline:
            busy = {address for _, address in in_flight.values()}
            while unsent and (address := address_for(unsent[-1], busy)):
                key = unsent.pop()
                if message_id := self._send(requests[key], address, limits.get(key, seconds)):
                    in_flight[message_id] = key, address
                    busy.add(address)
                else:
                    yield key, Fault(Cause.LOST, "Flower could not hand it the request.")
            if time.monotonic() > next_probe:
                probes, next_probe = self._probe(busy), time.monotonic() + _SECONDS_BETWEEN_PROBES
            time.sleep(self.poll_seconds)
            # The nodes are checked before the pull, so that a last reply is not taken for lost.
            gone: set[Address] = set()
            if time.monotonic() > next_check:
                gone = busy - set(self.online())
                next_check = time.monotonic() + _SECONDS_BETWEEN_NODE_CHECKS
            idle = self._idle(probes)
            for reply in self.grid.pull_messages(list(in_flight)) if in_flight else ():
                key, _ = in_flight.pop(reply.metadata.reply_to_message_id)
                yield key, _decoded(reply, requests[key].kind)
            for message_id, (key, address) in list(in_flight.items()):
                if address in gone:
                    fault = Fault(Cause.LOST, "its node went offline.")
                elif address in idle:
                    fault = Fault(Cause.LOST, "the request or its reply was lost on the way.")
                elif time.monotonic() > start + limits.get(key, math.inf):
                    fault = Fault(Cause.LATE, _FAR_TOO_LONG.format(limits[key]))
                else:
                    continue
                del in_flight[message_id]
                yield key, fault
        for key in [*(key for key, _ in in_flight.values()), *unsent]:
            yield key, Fault(Cause.LATE, f"it did not reply within {seconds:g} s (round-deadline).")

    def _probe(self, nodes: set[Address]) -> dict[str, Address]:
        """Send each node a hello, which waits behind its request.

        A SuperNode takes its messages in order. So if it answers the hello first, the request was
        lost, and a node that is only slow is never taken for one that lost it.
        """
        hello = Greet()
        sent = {self._send(hello, node, _SECONDS_BETWEEN_PROBES): node for node in nodes}
        return {message_id: node for message_id, node in sent.items() if message_id}

    def _idle(self, probes: dict[str, Address]) -> set[Address]:
        idle = set()
        for reply in self.grid.pull_messages(list(probes)) if probes else ():
            node = probes.pop(reply.metadata.reply_to_message_id)
            if not reply.has_error():  # as Flower answers for a hello that has expired
                idle.add(node)
        return idle

    def _send(self, request: Request, address: Address, seconds: float | None) -> str | None:
        # A request expires soon after its deadline, so that no node works on one that nobody awaits.
        life = min(seconds + 5, _LONGEST_LIFE) if seconds else _LONGEST_LIFE
        content = _encoded(request) if self.is_simulated else join_arrays(_encoded(request))
        message = Message(content, address.node_id, request.kind.value, ttl=life)
        with suppress(StopIteration):
            return next(iter(self.grid.push_messages([message])))
        return None


def _encoded(request: Request) -> RecordDict:
    model = Parameters(list(request.tensors), _NUMPY)
    if request.kind is Kind.FIT:
        return compat.fitins_to_recorddict(FitIns(model, request.config), True)
    if request.kind is Kind.EVALUATE:
        return compat.evaluateins_to_recorddict(EvaluateIns(model, request.config), True)
    if request.kind is Kind.GET_PROPERTIES:
        return compat.getpropertiesins_to_recorddict(GetPropertiesIns(request.config))
    return RecordDict()


def join_arrays(content: RecordDict) -> RecordDict:
    """A SuperLink handles each array in several calls, which take longer than a small model's round."""
    for name, record in list(content.array_records.items()):
        if len(record) > 1 and not name.startswith(_CHUNKED):
            parts = [array.data for array in record.values()]
            content[_JOINED + name] = ConfigRecord({"sizes": [*map(len, parts)]})
            content[name] = ArrayRecord({"0": Array("", (), _NUMPY, b"".join(parts))})
    return content


def split_arrays(content: RecordDict) -> None:
    for name in [name for name in content.config_records if name.startswith(_JOINED)]:
        sizes, model = cast(list[int], content.pop(name)["sizes"]), name.removeprefix(_JOINED)
        data, spans = content.array_records[model]["0"].data, pairwise(accumulate(sizes, initial=0))
        parts = {str(k): Array("", (), _NUMPY, data[a:b]) for k, (a, b) in enumerate(spans)}
        content[model] = ArrayRecord(parts)


def chunk_large_entries(content: RecordDict) -> None:
    """Flower uploads arrays in pieces of 5 MB, but all metrics in one, which the proxy limits."""
    for name, record in list(content.config_records.items()):
        arrays = ArrayRecord()
        for key, value in list(record.items()):
            if isinstance(value, bytes | str) and len(value) > _MOST_BYTES_IN_AN_ENTRY:
                data = value.encode() if isinstance(value, str) else value
                arrays[key], record[key] = Array("uint8", (len(data),), "bytes", data), value[:0]
        if arrays:
            content[_CHUNKED + name] = arrays


def _decoded(reply: Message, kind: Kind) -> Response | Fault:
    if reply.has_error():
        return fault_from(reply.error)
    try:
        split_arrays(reply.content)
        for name, arrays in reply.content.array_records.items():
            if name.startswith(_CHUNKED):
                record = reply.content.config_records[name.removeprefix(_CHUNKED)]
                for key, array in arrays.items():
                    record[key] = array.data.decode() if record[key] == "" else array.data
        if kind is Kind.FIT:
            fit = compat.recorddict_to_fitres(reply.content, keep_input=False)
            return Response(fit.metrics, fit.parameters.tensors, fit.num_examples)
        if kind is Kind.EVALUATE:
            return Response(compat.recorddict_to_evaluateres(reply.content).metrics)
        if kind is Kind.GET_PROPERTIES:
            return Response(compat.recorddict_to_getpropertiesres(reply.content).properties)
        hello = Hello.model_validate_json(str(reply.content["hello"]["json"]))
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
