"""Wrappers for a user's own Flower app, whose Strategy is of the Message API or of the legacy API."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import EvaluateIns, EvaluateRes, Parameters
from flwr.server import strategy as legacy
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from flwr.serverapp import strategy as modern
from flwr.serverapp.strategy import Result
from flwr.serverapp.strategy import Strategy as MessageStrategy

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.payload import NUMBERS_ONLY, from_numbers, pack
from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods.wrapper import Strategy, StrategyWrapper

_STEPS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
_FLOWERS_PRIVACY = tuple(
    getattr(api, f"DifferentialPrivacy{side}Side{bound}Clipping")
    for api in (legacy, modern)
    for side in ("Client", "Server")
    for bound in ("Fixed", "Adaptive")
)


class AppWrapper(StrategyWrapper, MessageStrategy):
    """A Strategy of the same API as the one inside. With messages, a client's name is its node id."""

    strategy: Any

    def __init__(self, strategy: Strategy | MessageStrategy, rounds: int) -> None:
        self._name, self._rounds, self._console = type(self).__name__, rounds, Console()
        if not isinstance(strategy, Strategy | MessageStrategy):
            raise InputError(
                f"{self._name} wraps an instance of a Strategy, such as "
                "flwr.serverapp.strategy.FedAvg() or flwr.server.strategy.FedAvg()."
            )
        super().__init__(strategy)  # type: ignore[arg-type]
        self._inside: list[Any] = [strategy]
        while isinstance(getattr(self._inside[-1], "strategy", None), Strategy | MessageStrategy):
            self._inside.append(self._inside[-1].strategy)
        self._uses_messages = isinstance(self._inside[-1], MessageStrategy)
        self._has_flowers_privacy = any(isinstance(each, _FLOWERS_PRIVACY) for each in self._inside)
        if self._has_flowers_privacy:
            self._console.warn(
                f"Flower's privacy noise covers the model alone. What {self._name} asks of the "
                "clients is exact, and outside that guarantee."
            )

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Run the Strategy, with the arguments of its own `start`. `num_rounds` may be left out."""
        if not self._uses_messages:
            raise InputError(
                "A Strategy from flwr.server.strategy has no start(). Return it from server_fn, or "
                "wrap one from flwr.serverapp.strategy."
            )
        if num_rounds not in (None, self._rounds):
            raise InputError(
                f"start() got num_rounds={num_rounds}, but {self._name} got rounds={self._rounds}. "
                "Give both the same number."
            )
        # Apps often override start(), as Flower's tutorial does. So theirs runs, on a stand-in that
        # shares their Strategy's attributes and has our steps.
        steps = {name: property(partial(lambda n, _: getattr(self, n), name)) for name in _STEPS}
        stand_in: Any = object.__new__(
            type(type(self.strategy).__name__, (type(self.strategy),), steps)
        )
        self.state, stand_in.__dict__ = {}, vars(self.strategy)
        result: Result = stand_in.start(grid, initial_arrays, self._rounds, *args, **kwargs)
        return result

    def summary(self) -> None:
        self.strategy.summary()

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        if self._uses_messages:
            raise InputError(
                "A Strategy from flwr.serverapp.strategy cannot be returned from server_fn. Call its "
                "start(), or wrap one from flwr.server.strategy."
            )
        return super().initialize_parameters(client_manager)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.prepare(server_round)
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        added = self.instruct(server_round, [str(m.metadata.dst_node_id) for m in messages])
        return [_adding(added[str(m.metadata.dst_node_id)], m) for m in messages]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        added: Payload = self.collect(server_round, self._taken_from(replies))
        self._recount(server_round, replies)
        arrays, metrics = self.strategy.aggregate_train(server_round, replies)
        return arrays, MetricRecord({**(metrics or {}), **added}) if added else metrics

    def _recount(self, round: int, replies: list[Message]) -> None:
        key = getattr(self._inside[-1], "weighted_by_key", "num-examples")
        records = {
            str(reply.metadata.src_node_id): record
            for reply in filter(Message.has_content, replies)
            for record in reply.content.metric_records.values()
            if key in record
        }
        sizes = {node: record[key] for node, record in records.items()}
        for node, size in self._counted_sizes(round, sizes).items():
            records[node][key] = size

    def _taken_from(self, replies: list[Message]) -> dict[str, Payload]:
        """Take the wrapper's entries out of the replies, or Flower would check and average them."""
        taken = {}
        for reply in filter(Message.has_content, replies):
            own: Payload = {}
            for name, record in list(reply.content.metric_records.items()):
                found = {
                    key: record.pop(key) for key in list(record) if key.startswith(self.prefix)
                }
                own |= found
                if found and not record:  # Flower allows only one MetricRecord
                    del reply.content[name]
            taken[str(reply.metadata.src_node_id)] = from_numbers(own)
        return taken


class EvaluationWrapper(AppWrapper):
    """Puts a question to every connected client, as part of a round's federated evaluation.

    A subclass overrides `question` and `answered`. The Strategy inside gets the replies of only
    those clients that it chose itself.
    """

    _asked: list[str] | None = None
    _chosen: set[str]

    def question(self, round: int) -> Payload | None:
        """Return what to add to each request, or None to leave this round alone."""

    def answered(
        self, round: int, asked: list[str], replies: dict[str, Payload], errors: list[str]
    ) -> None:
        """Take in the wrapper's part of each reply. A client that failed has none."""

    def configure_evaluate(self, server_round: int, *args: Any, **kwargs: Any) -> Any:
        requests = list(super().configure_evaluate(server_round, *args, **kwargs))
        self._asked = None
        if (question := self.question(server_round)) is None:
            return requests
        if self._uses_messages:
            return self._ask_nodes(server_round, question, requests, *args, **kwargs)
        return self._ask_proxies(question, requests, *args, **kwargs)

    def aggregate_evaluate(self, server_round: int, *args: Any, **kwargs: Any) -> Any:
        if self._asked is None:
            return super().aggregate_evaluate(server_round, *args, **kwargs)
        hear = self._hear_nodes if self._uses_messages else self._hear_proxies
        return hear(server_round, self._asked, *args, **kwargs)

    def _ask_nodes(
        self,
        round: int,
        question: Payload,
        messages: list[Message],
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
    ) -> list[Message]:
        self._chosen, rule = {str(m.metadata.dst_node_id) for m in messages}, self._inside[-1]
        usual = ConfigRecord({**config, "server-round": round})
        records: Payload = {getattr(rule, "configrecord_key", "config"): usual}
        kind = MessageType.EVALUATE
        if messages:
            records, kind = dict(messages[0].content), messages[0].metadata.message_type
        content = RecordDict(records | {getattr(rule, "arrayrecord_key", "arrays"): arrays})
        others = [node for node in grid.get_node_ids() if str(node) not in self._chosen]
        messages += [Message(content, node, kind) for node in others]
        self._asked = [str(message.metadata.dst_node_id) for message in messages]
        return [_adding(question, message) for message in messages]

    def _hear_nodes(self, round: int, asked: list[str], replies: Iterable[Message]) -> Any:
        replies = list(replies)
        errors = [str(reply.error.reason) for reply in replies if reply.has_error()]
        self.answered(round, asked, self._taken_from(replies), errors)
        chosen = [reply for reply in replies if str(reply.metadata.src_node_id) in self._chosen]
        return super().aggregate_evaluate(round, chosen)

    def _ask_proxies(
        self,
        question: Payload,
        requests: list[tuple[ClientProxy, EvaluateIns]],
        parameters: Parameters,
        client_manager: ClientManager,
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        self._chosen = {proxy.cid for proxy, _ in requests}
        usual = EvaluateIns(parameters, requests[0][1].config if requests else {})
        everyone = list(client_manager.all().values())
        requests += [(proxy, usual) for proxy in everyone if proxy.cid not in self._chosen]
        self._asked = [proxy.cid for proxy, _ in requests]
        return [(proxy, replace(r, config=r.config | pack(question))) for proxy, r in requests]

    def _hear_proxies(
        self,
        round: int,
        asked: list[str],
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[Any],
    ) -> Any:
        replies, plain = self._separated(results)
        errors = [f[1].status.message if isinstance(f, tuple) else str(f) for f in failures]
        self.answered(round, asked, replies, errors)
        chosen = [(proxy, result) for proxy, result in plain if proxy.cid in self._chosen]
        return super().aggregate_evaluate(round, chosen, failures) if self._chosen else (None, {})


def _adding(payload: Payload, message: Message) -> Message:
    """Give a message records of its own, since Flower's strategies share one among all."""
    if payload:
        added: Payload = pack(payload | {NUMBERS_ONLY: True})
        configs = dict(message.content.config_records) or {"config": ConfigRecord()}
        own = {name: ConfigRecord({**config, **added}) for name, config in configs.items()}
        message.content = RecordDict({**message.content, **own})
    return message
