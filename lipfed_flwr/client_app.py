"""The Flower ClientApp, for simulations and SuperNodes alike.

A SuperNode starts a process for every message, so PyTorch is imported only by those that need it.
"""

import logging
import traceback

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from lipfed_flwr.client.node_config import Node, is_simulated
from lipfed_flwr.config.run_description import CLIENT_RAISED, CLIENT_REFUSED, TRACEBACK
from lipfed_flwr.core.errors import GPU_MEMORY_ADVICE, InputError, RunError, file_trouble


def client_fn(context: Context) -> Client:
    from lipfed_flwr.client.numpy_client import SubgroupClient

    return SubgroupClient(Node.here(context.node_config)).to_client()


def plain_errors(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Reply with an error's cause alone, where Flower and Ray would send layers of tracebacks."""
    try:
        return call_next(message, context)
    except Exception as error:
        return Message(reported(error), reply_to=message)


def reported(error: Exception) -> Error:
    """Return the reply to an error, and see that an unexpected one's traceback reaches a log."""
    reply = described(error)
    if isinstance(error, InputError | RunError):
        return reply
    if is_simulated():  # Ray passes on a worker's log late, perhaps after the run has ended
        trace = "".join(traceback.format_exception(error))
        return Error(reply.code, f"{reply.reason}{TRACEBACK}{trace}")
    logging.getLogger("flwr").error("The client failed", exc_info=error)
    return reply


def described(error: Exception) -> Error:
    if isinstance(error, InputError | RunError):
        return Error(CLIENT_RAISED if isinstance(error, RunError) else CLIENT_REFUSED, str(error))
    if isinstance(error, OSError) and error.errno:
        return Error(CLIENT_RAISED, f"it {file_trouble(error)}")
    reason = f"{type(error).__name__}: {error}"
    if "CUDA" in reason and "out of memory" in reason:
        return Error(CLIENT_RAISED, f"the GPU ran out of memory. {GPU_MEMORY_ADVICE}")
    # Another CUDA error can spoil the process for all later work, so it counts as lost.
    return Error(ErrorCode.UNKNOWN if "CUDA" in reason else CLIENT_RAISED, reason)


def say_hello(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    if message.metadata.message_type != MessageType.QUERY:
        return call_next(message, context)
    hello = ConfigRecord({"json": Node.here(context.node_config).hello().model_dump_json()})
    return Message(RecordDict({"hello": hello}), reply_to=message)


app = ClientApp(client_fn=client_fn, mods=[plain_errors, say_hello])
