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

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_KEPT_IDLE = 600
_HANDLERS = ["lipfed_flwr.client.handlers", "lipfed_flwr.client.turns"]
# Each worker is a copy of a process that has imported these, which saves seconds.
_IMPORTED_ONCE = [__name__, "lipfed_flwr.client.site", *_HANDLERS]


class _Worker:
    """A process that answers one run's requests, and keeps its examples and its GPU between them."""

    def __init__(self, run: int, address: str, allowed: Sequence[str]) -> None:
        processes = multiprocessing.get_context("forkserver")
        processes.set_forkserver_preload(_IMPORTED_ONCE)
        self.run, (tokens, self.tokens) = run, processes.Pipe(duplex=False)
        self.process = processes.Process(target=_work, args=(tokens, address, allowed, os.getpid()))
        self.process.start()


def answer_requests(address: str, allowed: Sequence[str], goes_on: Callable[[], bool]) -> None:
    """Serve the SuperNode at this local address. A run may name only built-in and `allowed` code.

    It offers one request at a time, so one worker is enough.
    """
    wanted, worker = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]), None
    try:
        with RuntimeHttpClient.from_server_address(address, True, None, []) as node:
            while goes_on():
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                # The SuperNode may be starting or have ended, and the worker may just have ended.
                with suppress(httpx.TransportError, BrokenPipeError):
                    if not (offer := node.AcquireTask(wanted)).token:
                        continue
                    if not (
                        worker and worker.run == offer.task.run_id and worker.process.is_alive()
                    ):
                        _end_workers()
                        worker = _Worker(offer.task.run_id, address, allowed)
                    worker.tokens.send_bytes(offer.token.encode())
    finally:
        _end_workers()


def _end_workers() -> None:
    for process in multiprocessing.active_children():
        process.kill()


def _work(tokens: Connection, address: str, allowed: Sequence[str], parent: int) -> None:
    """If this process dies, the SuperNode misses its heartbeat and tells the server."""
    start_parent_process_monitor(parent)
    allow_only(allowed)
    while tokens.poll(_SECONDS_KEPT_IDLE):
        identity = [RuntimeTokenHttpInterceptor(tokens.recv_bytes().decode())]
        with RuntimeHttpClient.from_server_address(address, True, None, identity) as node:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(node))
            heartbeat.start()
            message, context, _, _ = pull_task_input(node)
            push_message(node, app(message, context), context)
            heartbeat.stop()
            push_task_output(node, context, SubStatus.COMPLETED, "")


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
