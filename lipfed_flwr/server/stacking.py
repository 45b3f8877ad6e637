"""Which clients of a simulation share a message, and train in one step."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, cast

from lipfed_flwr.config.options import is_built_in
from lipfed_flwr.core.engine import Answers, Engine
from lipfed_flwr.core.messages import Cause, Fault
from lipfed_flwr.core.requests import ClosingStep, ModelRequest, Request, Score, Several, Train
from lipfed_flwr.core.several import SEVERAL, joined, separated
from lipfed_flwr.methods.flower_rules import PROXIMAL_MU
from lipfed_flwr.server.plan import Plan

_MESSAGES_A_ROUND, _BYTES_OF_THEIR_MODELS = 32, 2**23


class StackingEngine:
    """Wraps an engine. Stack s has the clients from s * size on, so no result depends on the workers.

    Clients that train in turn share messages too, if they are many and small.
    """

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._engine, self._clients, self._size = engine, len(plan.task.clients), plan.stack_size
        self.is_simulated, self.has_workers = engine.is_simulated, engine.has_workers
        self.has_own_stacks = self._size > 1 and is_built_in(plan.settings.method)
        """Whether the replies are this package's own work. Checking one takes longer than making it."""

    def ask(self, requests: Mapping[int, Any], seconds: float | None) -> Answers:
        size, members = self._in_a_message(next(iter(requests.values()), None)), defaultdict(list)
        for key, request in sorted(requests.items()):
            members[request.client // size, self._joint_work(request)].append(key)
        groups = {keys[0]: keys for keys in members.values()}
        messages = {key: self._message([requests[k] for k in own]) for key, own in groups.items()}
        failed: dict[int, Request] = {}
        for key, answer in self._engine.ask(messages, seconds):
            if len(keys := groups[key]) == 1:
                yield key, answer
            elif not isinstance(answer, Fault):
                yield from zip(keys, separated(cast(bytes, answer.metrics[SEVERAL])), strict=True)
            elif answer.cause in (Cause.RAISED, Cause.REFUSED):
                answer.log()
                failed |= {k: requests[k] for k in keys}
            else:
                yield from ((k, answer) for k in keys)
        if failed:  # one by one, which shows whose fault it was
            yield from self._engine.ask(failed, seconds)

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        self._engine.wait_for(clients, seconds)

    def _in_a_message(self, first: Request | None) -> int:
        if not (first and (self.has_workers or isinstance(first, ModelRequest))):
            return 1
        if self._size > 1:
            return self._size
        room = _BYTES_OF_THEIR_MODELS // (sum(map(len, first.tensors)) + 1)
        return max(min(self._clients // _MESSAGES_A_ROUND, room), 1)

    def _joint_work(self, request: Any) -> object:
        """Those of a stack that are asked the same of the same model work together. None: in turn."""
        can_join = (
            (isinstance(request, Train) and not request.payload.get(PROXIMAL_MU))
            or (isinstance(request, Score) and request.client < self._clients)
            or (isinstance(request, ClosingStep) and self.has_own_stacks)
        )
        return (type(request), *request.tensors) if can_join and self._size > 1 else None

    def _message(self, requests: list[Request]) -> Request:
        if len(requests) == 1:
            return requests[0]
        several = joined((request.config, request.tensors, 0) for request in requests)
        return Several(several=several, are_stacked=self._joint_work(requests[0]) is not None)
