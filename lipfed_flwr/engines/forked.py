"""The local engine's workers: forks of this process, which start at once and share its memory."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path

import loky
import psutil

from lipfed_flwr.config import catalog
from lipfed_flwr.core.engine import Answers
from lipfed_flwr.core.errors import OUT_OF_MEMORY_ADVICE
from lipfed_flwr.core.messages import Cause, Fault, Response
from lipfed_flwr.core.requests import Request
from lipfed_flwr.server.plan import Plan

Answer = Callable[[Request], Response | Fault]
_inherited: Answer
"""Set in a worker alone. It holds the examples, so it must come by the fork and not by pickling."""
_IS_LINUX = sys.platform == "linux"
_FEWEST_ROWS_OF_AN_EXACT_FIT = 200_000  # with fewer, forking takes longer than it saves
_BYTES_OF_A_PROCESS = 200 * 2**20
# A container's limit, under either version of cgroups. psutil tells the host's memory.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_DIED = Fault(Cause.LOST, f"a worker process died. {OUT_OF_MEMORY_ADVICE}")


def can_fork(threads: int) -> bool:
    """Neither CUDA nor OpenMP's threads survive a fork, and only Linux's libraries allow one."""
    is_allowed = _IS_LINUX and not multiprocessing.current_process().daemon
    return is_allowed and threads == 1 and not _has_usable_gpu()


def _has_usable_gpu() -> bool:
    if "torch" not in sys.modules:  # the plan has imported it, if the method needs it
        return False
    from lipfed_flwr.training.device import choose_device

    return choose_device("auto").type == "cuda"


def usable_cores() -> int:
    return int(loky.cpu_count())


def free_memory() -> int:
    free, own = psutil.virtual_memory().available, psutil.Process().memory_info().rss
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(file).read_text()) - own)
    return int(free)


def worker_count(plan: Plan) -> int:
    """Return how many clients train at once: one per core, as far as the free memory goes."""
    is_exact, asked = catalog.is_exact(plan.settings.method), plan.settings.parallel_clients
    if is_exact and not asked and (plan.rows or 0) < _FEWEST_ROWS_OF_AN_EXACT_FIT:
        return 1
    if not can_fork(plan.settings.threads):
        return 1
    room = free_memory() // (_BYTES_OF_A_PROCESS + plan.training_bytes)
    return max(1, min(asked or min(usable_cores(), room), plan.stacks))


class Workers:
    """They are forked at the first request, and again after one has died."""

    def __init__(self, count: int, answer: Answer) -> None:
        self._count, self._answer = count, answer
        self._pool: ProcessPoolExecutor | None = None
        self._processes: set[multiprocessing.process.BaseProcess] = set()
        self._sizes: dict[int, int] = {}

    def ask(self, requests: Mapping[int, Request]) -> Answers:
        pool, waiting = self._pool or self._start(), set(requests)
        # The largest go first, so that no core is left alone with one at the end.
        order = sorted(requests, key=lambda client: -self._sizes.get(client, 0))
        with suppress(BrokenProcessPool):
            futures = {pool.submit(_serve, requests[k]): k for k in order}
            for future in as_completed(futures):
                client, answer = futures.pop(future), future.result()
                if isinstance(answer, Response) and answer.num_examples:
                    self._sizes[client] = answer.num_examples
                waiting.remove(client)
                yield client, answer
        if waiting:
            self.end()
            yield from ((client, _DIED) for client in sorted(waiting))

    def end(self) -> None:
        for process in self._processes:
            process.kill()
        if self._pool:
            self._pool.shutdown()
        self._pool, self._processes = None, set()

    def _start(self) -> ProcessPoolExecutor:
        others, context = multiprocessing.active_children(), multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(self._count, context, _become_worker, (self._answer,))
        with (
            _interrupts_put_off(),
            warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        ):
            self._pool.submit(int)  # forks them all. Python warns of the libraries' idle threads.
            self._processes = {*multiprocessing.active_children()} - {*others}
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


def _become_worker(answer: Answer) -> None:
    global _inherited
    _inherited = answer
    gc.freeze()  # or a collection would write to every inherited object, and so copy its page
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _serve(request: Request) -> Response | Fault:
    try:
        return _inherited(request)
    finally:
        sys.stdout.flush()  # what a method has printed, since a worker ends by being killed
