"""A site's side of Flower: answering with the installed release, and asking after its own key.

With `--isolation process` a SuperNode starts nothing, and offers each request to a process of the
site's choice. That is `answer_requests`, which never unpacks the code that a run brings.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.config import parse_config_args
from flwr.common.constant import SubStatus
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.app_utils import start_parent_process_monitor
from flwr.supercore.constant import TaskType
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from lipfed_flwr.config.importing import allow_only
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.engines.flower.client_app import app

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_KEPT_IDLE = 600
# Each worker is a copy of a process that has imported these, which saves seconds.
_IMPORTED_ONCE = [__name__, "lipfed_flwr.client.numpy_client", "lipfed_flwr.client.turns"]


class _Worker:
    """A process that answers one run's requests, and keeps its examples and its GPU between them."""

    def __init__(self, run: int, address: str, allowed: Sequence[str]) -> None:
        processes = multiprocessing.get_context("forkserver")
        processes.set_forkserver_preload(_IMPORTED_ONCE)
        self.run, (self._pipe, theirs) = run, processes.Pipe()
        self._process = processes.Process(
            target=_work, args=(theirs, address, allowed, os.getpid())
        )
        self._process.start()
        self._idle_since: float | None = time.monotonic()

    def take(self, token: str) -> None:
        self._idle_since = None
        with suppress(OSError):  # it has died, which the SuperNode finds out
            self._pipe.send_bytes(token.encode())

    def is_over(self, next_run: int | None) -> bool:
        """Tell whether it has died, or holds memory for a run that seems to have ended."""
        with suppress(EOFError, OSError):
            if self._pipe.poll():
                self._pipe.recv_bytes()
                self._idle_since = time.monotonic()
        if self._idle_since is None:
            return not self._process.is_alive()
        is_stale = time.monotonic() > self._idle_since + _SECONDS_KEPT_IDLE
        return is_stale or next_run not in (None, self.run) or not self._process.is_alive()

    def end(self) -> None:
        self._process.kill()
        self._process.join()


def answer_requests(address: str, allowed: Sequence[str], goes_on: Callable[[], bool]) -> None:
    """Serve the SuperNode at this local address. A run may name only built-in and `allowed` code."""
    wanted = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
    workers: dict[int, _Worker] = {}
    try:
        with RuntimeHttpClient.from_server_address(address, True, None, []) as node:
            while goes_on():
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                with suppress(httpx.TransportError):  # the SuperNode is starting, or has ended
                    offer = node.AcquireTask(wanted)
                    run = offer.task.run_id if offer.token else None
                    for over in [key for key, each in workers.items() if each.is_over(run)]:
                        workers.pop(over).end()
                    if run is not None:
                        workers[run] = workers.get(run) or _Worker(run, address, allowed)
                        workers[run].take(offer.token)
    finally:
        for worker in workers.values():
            worker.end()


def _work(pipe: Connection, address: str, allowed: Sequence[str], parent: int) -> None:
    """If this process dies, the SuperNode misses its heartbeat and tells the server."""
    start_parent_process_monitor(parent)
    allow_only(allowed)
    while True:
        identity = [RuntimeTokenHttpInterceptor(pipe.recv_bytes().decode())]
        with RuntimeHttpClient.from_server_address(address, True, None, identity) as node:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(node))
            heartbeat.start()
            message, context, _, _ = pull_task_input(node)
            push_message(node, app(message, context), context)
            heartbeat.stop()
            push_task_output(node, context, SubStatus.COMPLETED, "")
        pipe.send_bytes(b"")


def is_registered(address: str, authority: Path, key: EllipticCurvePrivateKey) -> bool:
    """Ask to go online with a heartbeat that is never granted, so that nothing changes.

    The SuperLink looks the key up first, and its refusal says which of the two was wrong.
    """
    signer = [NodeAuthHttpInterceptor(key, key.public_key())]
    request = ActivateNodeRequest(public_key=public_key_to_bytes(key.public_key()))
    with FleetHttpClient.from_server_address(
        address, False, authority.read_bytes(), signer
    ) as link:
        try:
            link.ActivateNode(request)
        except httpx.HTTPStatusError as error:
            refusal = FlowerError.from_json(error.response.text)
            if refusal and refusal.code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
                return False
            if not (refusal and refusal.code == ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL):
                raise
    return True


def read_run_config(text: str) -> dict[str, Any]:
    """Read what `flwr run --run-config` takes."""
    try:
        values = parse_config_args([text])
    except Exception as error:  # Flower raises its command line's own errors
        raise InputError(f"Cannot read the run config. {error}") from None
    if not values:
        raise InputError("Write the run config as for `flwr run`, as in 'label=\"died\" rounds=5'.")
    return values
