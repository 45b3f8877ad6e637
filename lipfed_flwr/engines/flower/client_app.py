"""The Flower ClientApp, for simulations and SuperNodes alike.

Flower's own SuperNode starts a process for every message, so each imports only what it needs.
"""

from functools import lru_cache
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from lipfed_flwr.client.failures import fault_for
from lipfed_flwr.client.node_config import NodeConfig, is_simulated, package_version, this_node
from lipfed_flwr.client.request_log import RequestLog
from lipfed_flwr.core.messages import Hello
from lipfed_flwr.engines.flower.link import (
    error_from,
    packed,
    unpacked,
)
from lipfed_flwr.privacy.roster import Roster


@lru_cache(maxsize=1)
def client_for(node: NodeConfig | None) -> Client:
    """Flower copies the app for every message, so its `Site` is kept here, with the open examples."""
    from lipfed_flwr.client.site import Site

    return Site(node).to_client()


def client_fn(context: Context) -> Client:
    return client_for(this_node(context.node_config))


def plain_errors(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Reply with an error's cause alone, where Flower and Ray would send layers of tracebacks."""
    try:
        return call_next(message, context)
    except Exception as error:
        return Message(error_from(fault_for(error, is_simulated())), reply_to=message)


def keep_log(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """At a site, a reply leaves only once it is in the log."""
    if not (node := this_node(context.node_config)):
        return call_next(message, context)
    message.content = unpacked(message.content)
    log = RequestLog(node.folder, message.metadata.run_id, message.metadata.message_id)
    kind = message.metadata.message_type
    log.asked("hello" if kind == MessageType.QUERY else kind, _values_in(message))
    log.sending(_values_in(reply := plain_errors(message, context, call_next)))
    if reply.has_content():
        reply.content = packed(reply.content)
    return reply


def _values_in(message: Message) -> dict[str, Any]:
    if message.has_error():
        return {"error": message.error.reason}
    values: dict[str, Any] = {}
    for name, record in message.content.items():
        if isinstance(record, ArrayRecord):
            values[name] = [array.data for array in record.values()]
        else:
            values |= {f"{name}.{k}" if k in values else k: v for k, v in record.items()}
    return values


def say_hello(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    if message.metadata.message_type != MessageType.QUERY:
        return call_next(message, context)
    node = this_node(context.node_config)
    hello = Hello(
        site=node.name if node else "simulated",
        partition=node.partition_id if node else None,
        num_partitions=node.num_partitions if node else None,
        is_simulated=node is None,
        version=package_version(),
        dataset=node.own_dataset if node else None,
    )
    if node:
        roster = Roster.pinned_in(node.folder)
        hello.roster = roster.fingerprint if roster else None
        hello.allows_plain = node.secure_aggregation is False
    else:
        import ray

        own = ray.get_runtime_context().get_assigned_resources()
        hello.gpu_share = own.get("GPU", 0)
        hello.workers_by_cpus = int(ray.cluster_resources()["CPU"] / own.get("CPU", 1))
    record = ConfigRecord({"json": hello.model_dump_json()})
    return Message(RecordDict({"hello": record}), reply_to=message)


app = ClientApp(client_fn=client_fn, mods=[plain_errors, keep_log, say_hello])
