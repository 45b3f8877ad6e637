"""Reaching the clients through Flower's Grid. Flower's semi-internal modules are used only here."""

import re
import time
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, Protocol

from flwr.app import Message, MessageType, RecordDict
from flwr.common import EvaluateIns, FitIns, GetPropertiesIns, MessageTypeLegacy
from flwr.compat.common import recorddict_compat as compat
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import Grid

from lipfed_flwr.errors import OUT_OF_MEMORY_ADVICE, InputError, RunError

Request = GetPropertiesIns | FitIns | EvaluateIns

CLIENT_RAISED = 1000
"""The error code of a failure in our own client code, which leaves the node fit for more work."""

_POLL_SECONDS = 0.02
_SECONDS_TO_CONNECT = 60
_MAX_IN_FLIGHT = 64  # every node's poll scans all stored messages

_CODECS: dict[type, tuple[str, Callable[..., RecordDict], Callable[..., Any]]] = {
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


class ClientError(RunError):
    """A client gave an error in place of a reply."""

    def __init__(self, client: int, reason: str, node_is_lost: bool = False) -> None:
        super().__init__(reason)
        self.client, self.node_is_lost = client, node_is_lost


class Nodes(Protocol):
    """The clients, numbered from 0."""

    def proxy(self, client: int) -> ClientProxy:
        """Return the handle that a Strategy gets. Its `cid` is the client's number."""

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """Return each client's reply, in the clients' order, or raise `ClientError`."""


def _first_sentence(reason: str) -> str:
    """Flower words an exception as <class 'X'>:<'message'>."""
    return re.split(r"\.\s|\n", reason.rpartition(":<'")[2])[0][:200]


class GridNodes:
    """A Grid's nodes, numbered by their partition ids, since Flower's node ids are random."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._node_ids: dict[int, int] = {}
        expected, deadline = 1, time.monotonic() + _SECONDS_TO_CONNECT
        while len(self._node_ids) < expected:
            new = sorted(set(grid.get_node_ids()) - set(self._node_ids.values()))
            if not new and time.monotonic() > deadline:
                raise RunError(
                    f"Only {len(self._node_ids)} nodes connected in {_SECONDS_TO_CONNECT} s."
                )
            greetings = dict.fromkeys(new, GetPropertiesIns({}))
            for node_id, reply in self._exchange(greetings, {id_: id_ for id_ in new}).items():
                client, expected = reply.properties["client"], reply.properties["num-nodes"]
                if self._node_ids.setdefault(client, node_id) != node_id:
                    raise InputError(f"Two nodes have partition-id {client}. Give each its own.")
            time.sleep(_POLL_SECONDS)

    def __len__(self) -> int:
        return len(self._node_ids)

    def proxy(self, client: int) -> ClientProxy:
        proxy = GridClientProxy(self._node_ids[client], self._grid, self._grid.run.run_id)
        proxy.cid = str(client)
        return proxy

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        return self._exchange(requests, self._node_ids)

    def _exchange(
        self, requests: Mapping[int, Request], node_ids: Mapping[int, int]
    ) -> dict[int, Any]:
        unsent = iter(requests)
        in_flight: dict[str, int] = {}
        replies: dict[int, Any] = {}
        errors: list[ClientError] = []
        while True:
            # After an error, wait for what is under way, so that a next run finds idle nodes.
            for client in islice(unsent, 0 if errors else _MAX_IN_FLIGHT - len(in_flight)):
                message_type, encode, _ = _CODECS[type(requests[client])]
                message = Message(encode(requests[client]), node_ids[client], message_type)
                for message_id in self._grid.push_messages([message]):
                    in_flight[message_id] = client
                if client not in in_flight.values():
                    errors.append(ClientError(client, "Flower did not take the message.", True))
            if not in_flight:
                break
            time.sleep(_POLL_SECONDS)
            for reply in self._grid.pull_messages(list(in_flight)):
                client = in_flight.pop(reply.metadata.reply_to_message_id)
                if not reply.has_error():
                    replies[client] = _CODECS[type(requests[client])][2](reply.content)
                elif reply.error.code == CLIENT_RAISED:
                    errors.append(ClientError(client, str(reply.error.reason)))
                else:
                    cause = _first_sentence(str(reply.error.reason))
                    reason = f"its process died or lost its GPU ({cause}). {OUT_OF_MEMORY_ADVICE}"
                    errors.append(ClientError(client, reason, node_is_lost=True))
        if errors:
            raise min(errors, key=lambda error: (not error.node_is_lost, error.client))
        return dict(sorted(replies.items()))
