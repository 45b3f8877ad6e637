"""The local engine: the clients train in this process or in forks of it, without Ray."""

import gc
import io
import logging
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from lipfed_flwr.client.failures import fault_for
from lipfed_flwr.client.site import Site
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Answers, Outcomes
from lipfed_flwr.core.errors import OUT_OF_MEMORY_ADVICE, InputError, RunError
from lipfed_flwr.core.messages import Cause, Fault, Kind, Response
from lipfed_flwr.core.payload import to_bytes, view_of
from lipfed_flwr.core.requests import Request
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.engines.choice import worker_count
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.serve import serve
from lipfed_flwr.storage.run_folder import append_log

_DIED = Fault(Cause.LOST, f"a worker process died. {OUT_OF_MEMORY_ADVICE}")
_inherited: "LocalEngine"
"""Set in a worker alone. It holds the examples, so it must come by the fork and not by pickling."""


def simulate(plans: Sequence[Plan], console: Console) -> Outcomes:
    """Train the runs in turn, and yield each one's error, or None."""
    said = None
    for plan in plans:
        if (count := worker_count(plan)) != said:
            clients = min(count * plan.stack_size, len(plan.task.clients))
            how = f"{clients} clients" if clients > 1 else "one client"
            console.say(f"Using the local engine: {how} at a time")
        said, failure = count, None
        with ExitStack() as stack:
            if "torch" in sys.modules:  # an exact method does without it
                from lipfed_flwr.training.device import fresh_torch_state

                stack.enter_context(fresh_torch_state())
            stack.enter_context(_logging_to_folder(plan))
            try:
                serve(stack.enter_context(closing(LocalEngine(plan.data, count))), plan, console)
            except (InputError, RunError) as error:
                failure = error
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


class LocalEngine:
    """This process prepares all the examples in the first exchange, and any forks inherit them.

    Those start at once and share its memory. They are forked again after one has died.
    """

    is_simulated, has_workers = True, False

    def __init__(self, data: FederatedData | None = None, at_once: int = 1) -> None:
        self._site, self._at_once = Site(None, data), at_once
        self._pool: ProcessPoolExecutor | None = None
        self._workers: set[multiprocessing.process.BaseProcess] = set()
        self._sizes: dict[int, int] = {}

    def ask(self, requests: Mapping[int, Request], seconds: float | None) -> Answers:
        if self._at_once > 1 and all(r.kind is not Kind.GET_PROPERTIES for r in requests.values()):
            return self._ask_workers(requests)
        return ((client, self.answer(client, requests[client])) for client in sorted(requests))

    def answer(self, client: int, request: Request) -> Response | Fault:
        model = [view_of(tensor) for tensor in request.tensors]
        try:
            if request.kind is Kind.GET_PROPERTIES:
                return Response(self._site.get_properties(request.config))
            if request.kind is Kind.EVALUATE:
                return Response(self._site.evaluate(model, request.config)[2])
            trained, size, metrics = self._site.fit(model, request.config)
            return Response(metrics, [to_bytes(array) for array in trained], size)
        except Exception as error:
            fault = fault_for(error, is_simulated=True)
            # This process would only fail in the same way again.
            return replace(fault, cause=Cause.MACHINE) if fault.may_pass else fault

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        pass

    def close(self) -> None:
        self._end_workers()
        self._site.forget()

    def _ask_workers(self, requests: Mapping[int, Request]) -> Answers:
        pool, waiting = self._pool or self._fork(), set(requests)
        # The largest go first, so that no core is left alone with one at the end.
        order = sorted(requests, key=lambda client: -self._sizes.get(client, 0))
        with suppress(BrokenProcessPool):
            futures = {pool.submit(_answer, k, requests[k]): k for k in order}
            for future in as_completed(futures):
                client, answer = futures.pop(future), future.result()
                if isinstance(answer, Response) and answer.num_examples:
                    self._sizes[client] = answer.num_examples
                waiting.remove(client)
                yield client, answer
        if waiting:
            self._end_workers()
            yield from ((client, _DIED) for client in sorted(waiting))

    def _end_workers(self) -> None:
        for process in self._workers:
            process.kill()
        if self._pool:
            self._pool.shutdown()
        self._pool, self._workers = None, set()

    def _fork(self) -> ProcessPoolExecutor:
        others, context = multiprocessing.active_children(), multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(self._at_once, context, _become_worker, (self,))
        with (
            _interrupts_put_off(),
            warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        ):
            self._pool.submit(int)  # forks them all. Python warns of the libraries' idle threads.
            self._workers = {*multiprocessing.active_children()} - {*others}
        return self._pool


@contextmanager
def _interrupts_put_off() -> Iterator[None]:
    """Python drops a KeyboardInterrupt that is raised in one of the libraries' hooks on a fork."""
    is_main, caught = threading.current_thread() is threading.main_thread(), list[int]()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    handlers = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])


def _become_worker(engine: LocalEngine) -> None:
    global _inherited
    _inherited = engine
    gc.freeze()  # or a collection would write to every inherited object, and so copy its page
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _answer(client: int, request: Request) -> Response | Fault:
    answer = _inherited.answer(client, request)
    sys.stdout.flush()  # what a method has printed, since a worker ends by being killed
    return answer
