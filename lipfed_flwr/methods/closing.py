"""The server's side of the exchanges that follow the last round."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods.fedavg import Setup

Instructions = Callable[[int], Payload]
Check = Callable[[int, Payload], object]


@dataclass(frozen=True)
class Closing:
    """What `Method.close` gets. The exchanges start again after a kill, and after more rounds."""

    setup: Setup
    _exchange: Callable[[str, Instructions, Check], dict[int, Payload]] = field(repr=False)
    _fit_threshold: Callable[[], None] = field(repr=False)

    def ask(
        self, step: str, payload: Payload | Instructions | None = None, check: Check | None = None
    ) -> dict[int, Payload]:
        """Have every site run this method's `closing_step(step)`.

        Args:
            step: A name of the method's choice.
            payload: What arrives in `turn.received`, or a function that gives it for a client.
            check: Called with a client and its reply. It raises `ValueError` to reject that.

        Returns:
            The replies by client. Under a `quorum` some may be missing, and a site that has missed
            one step is not asked again.

        Raises:
            RunError: Too few sites answered.

        Example:
            counts = closing.ask("count")
            closing.ask("shift", {"total": sum(reply["count"] for reply in counts.values())})
        """
        instructions = payload if callable(payload) else lambda client: payload or {}
        return self._exchange(step, instructions, check or (lambda client, reply: None))

    def fit_threshold(self) -> None:
        """Fit a `threshold` that aims at a sensitivity now, and not after the last step.

        Later steps find it in `turn.site.threshold`. Without such a setting this does nothing.
        """
        self._fit_threshold()
