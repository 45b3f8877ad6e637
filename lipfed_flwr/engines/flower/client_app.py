"""The Flower ClientApp, for simulations and SuperNodes alike.

A SuperNode starts a process for every message, so PyTorch is imported only by those that need it.
"""

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from lipfed_flwr.client.failures import fault_for
from lipfed_flwr.client.node_config import Node, is_simulated
from lipfed_flwr.engines.flower.link import AUDIT, error_from


def client_fn(context: Context) -> Client:
    from lipfed_flwr.client.numpy_client import SubgroupClient

    return SubgroupClient(Node.here(context.node_config)).to_client()


def plain_errors(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Reply with an error's cause alone, where Flower and Ray would send layers of tracebacks."""
    try:
        return call_next(message, context)
    except Exception as error:
        return Message(error_from(fault_for(error, is_simulated())), reply_to=message)


def answer_query(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    if message.metadata.message_type != MessageType.QUERY:
        return call_next(message, context)
    node = Node.here(context.node_config)
    if AUDIT in message.content:
        from lipfed_flwr.client.auditing import answer

        counts = ConfigRecord(dict(answer(node, message.content[AUDIT])))
        return Message(RecordDict({AUDIT: counts}), reply_to=message)
    hello = ConfigRecord({"json": node.hello().model_dump_json()})
    return Message(RecordDict({"hello": hello}), reply_to=message)


app = ClientApp(client_fn=client_fn, mods=[plain_errors, answer_query])
