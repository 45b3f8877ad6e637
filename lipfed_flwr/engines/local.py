"""The local engine: the clients train in this process or in forks of it, without Ray."""

import io
import logging
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from lipfed_flwr.client.failures import fault_for
from lipfed_flwr.client.site import Site
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Answers, Outcomes
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.core.messages import Cause, Fault, Kind, Response
from lipfed_flwr.core.payload import to_bytes, view_of
from lipfed_flwr.core.requests import Request
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.engines.forked import Workers, worker_count
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.serve import serve
from lipfed_flwr.storage.run_folder import append_log


class LocalEngine:
    """This process prepares all the examples in the first exchange, and any forks inherit them."""

    is_simulated, has_workers = True, False

    def __init__(self, data: FederatedData | None = None, at_once: int = 1) -> None:
        self._site = Site(None, data)
        self._answer = partial(_answer, self._site)
        self._workers = Workers(at_once, self._answer) if at_once > 1 else None

    def ask(self, requests: Mapping[int, Request], seconds: float | None) -> Answers:
        if self._workers and all(e.kind is not Kind.GET_PROPERTIES for e in requests.values()):
            return self._workers.ask(requests)
        return ((client, self.answer(client, requests[client])) for client in sorted(requests))

    def answer(self, client: int, request: Request) -> Response | Fault:
        return self._answer(request)

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        pass

    def close(self) -> None:
        if self._workers:
            self._workers.end()
        self._site.forget()


def _answer(client: Site, request: Request) -> Response | Fault:
    model = [view_of(tensor) for tensor in request.tensors]
    try:
        if request.kind is Kind.GET_PROPERTIES:
            return Response(client.get_properties(request.config))
        if request.kind is Kind.EVALUATE:
            return Response(client.evaluate(model, request.config)[2])
        trained, size, metrics = client.fit(model, request.config)
        return Response(metrics, [to_bytes(array) for array in trained], size)
    except Exception as error:
        fault = fault_for(error, is_simulated=True)
        # This process would only fail in the same way again.
        return replace(fault, cause=Cause.MACHINE) if fault.may_pass else fault


def simulate(plans: Sequence[Plan], console: Console) -> Outcomes:
    """Train the runs in turn, and yield each one's error, or None."""
    said = None
    for plan in plans:
        if (count := worker_count(plan)) != said:
            clients = min(count * plan.stack_size, len(plan.task.clients))
            how = f"{clients} clients" if clients > 1 else "one client"
            console.say(f"Using the local engine: {how} at a time")
        said, failure, engine = count, None, LocalEngine(plan.data, count)
        with _own_torch_state(), _logging_to_folder(plan), closing(engine):
            try:
                serve(engine, plan, console)
            except (InputError, RunError) as error:
                failure = error
        yield failure


def _own_torch_state() -> AbstractContextManager[None]:
    if "torch" not in sys.modules:  # an exact method does without it
        return nullcontext()
    from lipfed_flwr.training.device import fresh_torch_state

    return fresh_torch_state()


@contextmanager
def _logging_to_folder(plan: Plan) -> Iterator[None]:
    logger, handler = logging.getLogger("lipfed_flwr"), logging.StreamHandler(text := io.StringIO())
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        append_log(plan.settings.folder, text.getvalue())
