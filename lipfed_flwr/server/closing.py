"""After the last round: the methods' closing exchanges, then the threshold."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from lipfed_flwr.core import messages as keys
from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.messages import Response
from lipfed_flwr.core.payload import check_counts, unpack
from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods.closing import Check, Closing, Instructions
from lipfed_flwr.methods.composition import load_parts, sharing_of
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.metrics.tally import MAX_BINS
from lipfed_flwr.server.replies import check_finite
from lipfed_flwr.training.threshold import threshold_for

Send = Callable[[Mapping[int, Payload], Callable[[int, Response], Payload]], dict[int, Payload]]
"""Sends the last model with a payload for each client, and returns the replies as they are read."""


class ClosingExchanges:
    """Nothing of them is in a checkpoint: each site starts them from its last round's state."""

    def __init__(self, setup: Setup, send: Send) -> None:
        self._setup, self._send = setup, send
        self._steps_done = [0] * len(setup.task.clients)
        self._has_fitted = False
        self._threshold_of_sites: float | None = None
        self.threshold = setup.settings.fixed_threshold
        """That of the global model."""

    def run(self) -> None:
        for number, part in enumerate(load_parts(self._setup.settings.method)):
            part.close(Closing(self._setup, partial(self._exchange, number), self._fit_threshold))
        self._fit_threshold()

    def position(self, client: int) -> Payload:
        """Return what tells a client where it stands."""
        known = {} if (t := self._threshold_of_sites) is None else {keys.THRESHOLD: t}
        return known | {keys.STEPS_DONE: self._steps_done[client]}

    def _exchange(
        self, part: int, step: str, instructions: Instructions, check: Check
    ) -> dict[int, Payload]:
        def read(client: int, response: Response) -> Payload:
            check_finite(reply := unpack(response.metrics))
            check(client, reply)
            return reply

        done, named = max(self._steps_done), {keys.PART: part, keys.STEP: step}
        present = [client for client, steps in enumerate(self._steps_done) if steps == done]
        replies = self._send({k: instructions(k) | self.position(k) | named for k in present}, read)
        for client in replies:
            self._steps_done[client] += 1
        return replies

    def _fit_threshold(self) -> None:
        settings = self._setup.settings
        if settings.sensitivity is None or self._has_fitted:
            return
        self._has_fitted = True
        models = () if sharing_of(settings.method) == "nothing" else ("site", "global")

        def check(client: int, reply: Payload) -> None:
            for model in models:
                check_counts(reply, model, MAX_BINS)

        replies = self._exchange(keys.NO_PART, "threshold", lambda client: {}, check).values()
        if models:  # otherwise each site has fitted its own
            self._threshold_of_sites, self.threshold = (
                threshold_for(settings.sensitivity, np.sum([r[model] for r in replies], axis=0))
                for model in models
            )
            if self.threshold is None:
                raise RunError("no training row has the positive label. Leave out threshold.")
