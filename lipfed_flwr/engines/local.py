"""The local engine: the clients take turns in this process, without Ray."""

import io
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from lipfed_flwr.client.failures import fault_for
from lipfed_flwr.client.node_config import Node
from lipfed_flwr.client.numpy_client import SubgroupClient
from lipfed_flwr.client.workspace import forget_workspace
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.core.messages import Answers, Cause, Fault, Kind, Outcomes, Request, Response
from lipfed_flwr.core.payload import to_bytes, view_of
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.serve import serve
from lipfed_flwr.storage.run_folder import append_log
from lipfed_flwr.training.device import fresh_torch_state


class LocalEngine:
    is_simulated, has_workers = True, False

    def ask(self, requests: Mapping[int, Request], seconds: float | None) -> Answers:
        for client, request in sorted(requests.items()):
            yield client, self.answer(client, request)

    def answer(self, client: int, request: Request) -> Response | Fault:
        numpy_client, model = SubgroupClient(Node(None)), [view_of(t) for t in request.tensors]
        try:
            if request.kind is Kind.GET_PROPERTIES:
                return Response(numpy_client.get_properties(request.config))
            if request.kind is Kind.EVALUATE:
                return Response(numpy_client.evaluate(model, request.config)[2])
            trained, size, metrics = numpy_client.fit(model, request.config)
            return Response(metrics, [to_bytes(array) for array in trained], size)
        except Exception as error:
            fault = fault_for(error, is_simulated=True)
            # There is no other process in which to try again.
            return replace(fault, cause=Cause.RAISED) if fault.may_pass else fault

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        pass


def simulate(plans: Sequence[Plan], console: Console) -> Outcomes:
    """Train the runs in turn, and yield each one's error, or None."""
    console.say("Using the local engine: one client at a time, in this process")
    for plan in plans:
        failure = None
        with fresh_torch_state(), _logging_to_folder(plan):
            try:
                serve(LocalEngine(), plan, console)
            except (InputError, RunError) as error:
                failure = error
            finally:
                forget_workspace()
        yield failure


@contextmanager
def _logging_to_folder(plan: Plan) -> Iterator[None]:
    logger, handler = logging.getLogger("lipfed_flwr"), logging.StreamHandler(text := io.StringIO())
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        append_log(plan.settings.folder, text.getvalue())
