"""The Flower ClientApp, for `flwr run` and `lipfed run` alike."""

import logging

from flwr.app import Context, Error, Message
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from lipfed_flwr.errors import InputError, RunError
from lipfed_flwr.federation.client import SubgroupClient
from lipfed_flwr.federation.nodes import CLIENT_RAISED


def client_fn(context: Context) -> Client:
    node = context.node_config
    if not {"partition-id", "num-partitions"} <= node.keys():
        raise InputError("Start the node with --node-config 'partition-id=K num-partitions=N'.")
    return SubgroupClient(int(node["partition-id"]), int(node["num-partitions"])).to_client()


def plain_errors(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Reply with an error's cause alone, where Flower and Ray would send layers of tracebacks."""
    try:
        return call_next(message, context)
    except (InputError, RunError) as error:
        reason = str(error)
    except Exception as error:
        logging.getLogger(__name__).exception("The client failed")
        reason = f"{type(error).__name__}: {error}"
        if "CUDA" in reason:  # such an error can spoil the process for all later work
            return Message(Error(ErrorCode.UNKNOWN, reason), reply_to=message)
    return Message(Error(CLIENT_RAISED, reason), reply_to=message)


app = ClientApp(client_fn=client_fn, mods=[plain_errors])
