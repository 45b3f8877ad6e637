"""The deadline of a SuperNode's request where `round-deadline` is unset."""

from collections import Counter
from collections.abc import Hashable

from lipfed_flwr.core.messages import Cause, Fault, Response
from lipfed_flwr.core.requests import ClosingStep, ModelRequest, Request, Train
from lipfed_flwr.engines.flower.link import Address

_LEAST_SECONDS, _TIMES_THE_LONGEST, _MOST_DOUBLINGS = 600, 10, 2


class Deadlines:
    """deadline = max(10 minutes, 10 x the longest that this node took for the same work) x 2^misses.

    Work that a node has not yet done since its last start has no deadline. A missed one is doubled,
    since the next try may have to wait for the late one to end.
    """

    def __init__(self) -> None:
        self._longest: dict[Hashable, float] = {}
        self._misses: Counter[Address] = Counter()
        self._tries: dict[int, tuple[str, float]] = {}

    def seconds(self, node: Address, request: Request) -> float | None:
        if (longest := self._longest.get((node, _work(request)))) is None:
            return None
        factor: int = 2 ** min(self._misses[node], _MOST_DOUBLINGS)
        return max(_LEAST_SECONDS, _TIMES_THE_LONGEST * longest) * factor

    def note(self, node: Address, request: Request, answer: Response | Fault, took: float) -> None:
        if isinstance(request, Train) and request.secure:
            # A retry may get the stored reply at once, so the time of all the tries counts.
            terms, before = self._tries.get(request.client, ("", 0))
            took += before if terms == request.secure else 0
            self._tries[request.client] = request.secure, took
        if isinstance(answer, Fault):
            self._misses[node] += answer.cause is Cause.LATE
        elif isinstance(request, ModelRequest):
            key = node, _work(request)
            self._longest[key], self._misses[node] = max(took, self._longest.get(key, 0)), 0


def _work(request: Request) -> Hashable:
    """Requests with other entries, other switches or another closing step ask for other work."""
    config = request.config
    switches = frozenset(name for name, value in config.items() if value is True)
    step = (request.part, request.step) if isinstance(request, ClosingStep) else None
    return type(request), frozenset(config), switches, step
