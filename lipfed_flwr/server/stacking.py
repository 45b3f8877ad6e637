"""Which clients of a simulation share a message, and train in one step."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import cast

from lipfed_flwr.core.engine import Answers, Engine
from lipfed_flwr.core.messages import Cause, Fault
from lipfed_flwr.core.requests import ModelRequest, Request, Several
from lipfed_flwr.core.several import SEVERAL, joined, separated

_MESSAGES_A_ROUND, _BYTES_OF_THEIR_MODELS = 32, 2**23


class StackingEngine:
    """Wraps an engine. Stack s has the clients from s * size on, so no result depends on the workers.

    Clients that train in turn share messages too, if they are many and small.
    """

    def __init__(self, engine: Engine, clients: int, stack_size: int) -> None:
        self._engine, self._clients, self._stack_size = engine, clients, stack_size
        self.is_simulated, self.has_workers = engine.is_simulated, engine.has_workers

    def ask(self, requests: Mapping[int, Request], seconds: float | None) -> Answers:
        size, members = self._size(requests.values()), defaultdict(list)
        for client in sorted(requests):
            members[client // size].append(client)
        groups = {clients[0]: clients for clients in members.values()}
        messages = {key: self._message([requests[k] for k in own]) for key, own in groups.items()}
        failed: dict[int, Request] = {}
        for key, answer in self._engine.ask(messages, seconds):
            if len(clients := groups[key]) == 1:
                yield key, answer
            elif not isinstance(answer, Fault):
                replies = separated(cast(bytes, answer.metrics[SEVERAL]), self._stack_size > 1)
                yield from zip(clients, replies, strict=True)
            elif answer.cause in (Cause.RAISED, Cause.REFUSED):
                answer.log()
                failed |= {client: requests[client] for client in clients}
            else:
                yield from ((client, answer) for client in clients)
        if failed:  # one by one, which shows whose fault it was
            yield from self._engine.ask(failed, seconds)

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        self._engine.wait_for(clients, seconds)

    def _size(self, requests: Collection[Request]) -> int:
        first = next(iter(requests), None)
        if not (self.has_workers or isinstance(first, ModelRequest)):
            return 1
        if self._stack_size > 1:
            return self._stack_size
        model = sum(map(len, first.tensors)) if first else 0
        in_turn = min(self._clients // _MESSAGES_A_ROUND, _BYTES_OF_THEIR_MODELS // (model + 1))
        return max(in_turn, 1)

    def _message(self, requests: list[Request]) -> Request:
        if len(requests) == 1:
            return requests[0]
        several = joined((request.config, request.tensors, 0) for request in requests)
        return Several(several=several, are_stacked=self._stack_size > 1)


def balanced(clients: int, most: int) -> int:
    """Return the size that makes the fewest stacks, and those about equal."""
    return math.ceil(clients / math.ceil(clients / max(most, 1)))
