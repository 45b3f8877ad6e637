"""`flower-supernode`, but after a reply it looks for the next request sooner.

Flower's sleeps for 3 s whenever it finds none, which is most of a short round.
"""

import time
from types import SimpleNamespace

from flwr.supernode import start_client_internal
from flwr.supernode.cli import flower_supernode

_IDLE_SLEEP, _SECONDS_ALERT, _TIMES_AS_OFTEN = 3, 10, 5


class Sleeper:
    """Flower's shorter sleeps are those in which it waits for this node's own reply."""

    def __init__(self) -> None:
        self._alert_until = 0.0

    def __call__(self, seconds: float) -> None:
        if seconds < _IDLE_SLEEP:
            self._alert_until = time.monotonic() + _SECONDS_ALERT
        time.sleep(seconds / _TIMES_AS_OFTEN if time.monotonic() < self._alert_until else seconds)


if __name__ == "__main__":
    vars(start_client_internal)["time"] = SimpleNamespace(sleep=Sleeper())
    flower_supernode()
