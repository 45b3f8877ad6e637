"""After the last round: the methods' closing exchanges, then the threshold."""

from collections.abc import Mapping
from functools import partial

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.messages import Response
from lipfed_flwr.core.payload import check_counts, pack
from lipfed_flwr.core.requests import ClosingStep, Score
from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods.composition import load_parts, sharing_of
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.method import Check, Closing, Instructions
from lipfed_flwr.metrics.tally import MAX_BINS
from lipfed_flwr.privacy.replies import Reply
from lipfed_flwr.server.attendance import Attendance
from lipfed_flwr.server.replies import finite_payload
from lipfed_flwr.training.threshold import DEVIATIONS, threshold_for


class ClosingExchanges:
    """Nothing of them is in a checkpoint: each site starts them from its last round's state."""

    def __init__(
        self, setup: Setup, attendance: Attendance, round: int, common: Mapping[int, Payload]
    ) -> None:
        """`common` has, for each client, the fields that every request with the last model has."""
        self._setup, self._attendance, self._round = setup, attendance, round
        self._fields: dict[int, Payload] = {k: own | {"steps_done": 0} for k, own in common.items()}
        self._steps, self._has_fitted = 0, False
        self.threshold = setup.settings.fixed_threshold
        """That of the global model."""

    def run(self) -> dict[int, Score]:
        """Return the requests of the last scoring."""
        for number, part in enumerate(load_parts(self._setup.settings.method)):
            part.close(Closing(self._setup, partial(self._exchange, number), self._fit_threshold))
        self._fit_threshold()
        return {client: Score(**own, in_full=True) for client, own in self._fields.items()}

    def _exchange(
        self, part: int | None, step: str, instructions: Instructions, check: Check
    ) -> dict[int, Payload]:
        def read(client: int, response: Response) -> Payload:
            reply = finite_payload(Reply.read(response))
            check(client, reply)
            return reply

        ask = partial(ClosingStep, round=self._round + 1, part=part, step=step)
        present = {k: own for k, own in self._fields.items() if own["steps_done"] == self._steps}
        requests = {k: ask(**own, payload=pack(instructions(k))) for k, own in present.items()}
        replies = self._attendance.ask(requests, read, self._round)
        self._steps += bool(replies)
        for client in replies:
            self._fields[client]["steps_done"] += 1
        return replies

    def _fit_threshold(self) -> None:
        settings = self._setup.settings
        if settings.sensitivity is None or self._has_fitted:
            return
        self._has_fitted = True
        models = () if sharing_of(settings.method) == "nothing" else ("site", "global")

        def check(client: int, reply: Payload) -> None:
            for model in models:
                check_counts(reply, model, MAX_BINS, at_most=self._setup.group_sizes.sum())
                check_counts(reply, model + DEVIATIONS, MAX_BINS, at_most=MAX_BINS)

        replies = self._exchange(None, "threshold", lambda client: {}, check).values()
        if models:  # otherwise each site has fitted its own
            of_sites, self.threshold = (
                threshold_for(settings.sensitivity, *((r[m], r[m + DEVIATIONS]) for r in replies))
                for m in models
            )
            if self.threshold is None:
                raise RunError(
                    "no site trains on enough people with the positive label (hide-below). Give "
                    "threshold a probability."
                )
            for own in self._fields.values():
                own["threshold"] = of_sites
