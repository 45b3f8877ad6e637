"""A round under secure aggregation. The server rule gets the sites' mean as each one's update."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.messages import Response
from lipfed_flwr.core.payload import pack, to_bytes, unpack, view_of
from lipfed_flwr.core.requests import Measure, Score, Train
from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.summing import model_replies, site_instructions
from lipfed_flwr.privacy import masks
from lipfed_flwr.privacy.replies import Reply, Scored, Trained
from lipfed_flwr.privacy.terms import Terms, counters_in, digest_of, split_off
from lipfed_flwr.server.attendance import Attendance
from lipfed_flwr.server.replies import check_payload, read_scored, read_trained
from lipfed_flwr.server.strategy import StrategyRunner


@dataclass(frozen=True)
class SecureSum:
    setup: Setup
    runner: StrategyRunner
    attendance: Attendance

    def ask(self, requests: Mapping[int, Train | Score], round: int) -> dict[int, Scored]:
        """A sum that lacks a site is noise. So under a quorum the others train again without it."""
        fits = {k: request for k, request in requests.items() if isinstance(request, Train)}
        scorings = {k: request for k, request in requests.items() if isinstance(request, Score)}
        measured = self._measured(fits, round) if self.runner.weighs_by_replies else None
        fits = {k: fits[k] for k in sorted(fits) if measured is None or k in measured}
        scores: dict[int, Scored] = {}
        while fits or scorings:
            secure = self._terms(fits, measured or {}, round).model_dump_json() if fits else None
            fits = {k: request.model_copy(update={"secure": secure}) for k, request in fits.items()}
            exchange = _Exchange(self.setup, fits)
            replies = self.attendance.ask(fits | scorings, exchange.read, round)
            scores |= {k: replies[k] for k in scorings if k in replies}
            if fits and replies.keys() >= fits.keys():
                return dict(sorted((scores | exchange.opened()).items()))
            fits, scorings = {k: request for k, request in fits.items() if k in replies}, {}
        return scores

    def _measured(self, fits: Mapping[int, Train], round: int) -> dict[int, Payload]:
        def read(client: int, response: Response) -> Payload:
            return check_payload(Reply.read(response).payload, fits[client], self.setup)

        fields = Measure.model_fields.keys() - {"ask"}
        requests = {k: Measure(**{n: getattr(fit, n) for n in fields}) for k, fit in fits.items()}
        return self.attendance.ask(requests, read, round)

    def _terms(
        self, fits: Mapping[int, Train], measured: Mapping[int, Payload], round: int
    ) -> Terms:
        names = site_instructions(self.setup.settings.method)
        own, common = zip(
            *(split_off(unpack(f.payload), names) for f in fits.values()), strict=True
        )
        first, *others = fits.values()
        if len(set(map(digest_of, common))) > 1 or any(f.tensors != first.tensors for f in others):
            raise RunError(
                "the method sends the sites different things, which a secure sum turns into noise. "
                "Send all the same model, and list the entries that differ in site_instructions."
            )
        weights = self.runner.summed_weights(round, {k: measured.get(k, {}) for k in fits})
        return Terms(
            nonce=secrets.token_hex(16),
            members=list(fits),
            weights=(weights / weights.sum(axis=1, keepdims=True)).tolist(),
            instructions=list(map(digest_of, own)),
            same_history=all(fit.last_turn == first.last_turn for fit in others),
        )


class _Exchange:
    """Adds each vector up as it comes, so that any number of sites fits in memory."""

    def __init__(self, setup: Setup, fits: Mapping[int, Train]) -> None:
        self._setup, self._fits, model = setup, fits, setup.initial_model
        self._counters, self._like = counters_in(model), model_replies(setup.settings.method, model)
        self._replies: dict[int, Trained] = {}

    def read(self, client: int, response: Response) -> Scored:
        if client not in self._fits:
            return read_scored(response, self._setup)
        reply = read_trained(response, self._fits[client], self._setup)
        [vector], reply.model = map(view_of, response.tensors), ()
        if not self._replies:
            model = dict(zip(self._setup.initial_model, self._fits[client].tensors, strict=True))
            self._starts = {n: view_of(t) for n, t in model.items() if n not in self._counters}
            self._starts |= {k: np.zeros_like(view_of(model[self._like[k]])) for k in reply.summed}
            self._summed = reply.summed
            self._total = np.zeros(masks.length_for(self._starts), "<i8")
        found = vector.dtype, vector.shape, reply.summed, len(reply.counters)
        if found != (masks.WORD, self._total.shape, self._summed, len(self._counters)):
            raise ValueError("its masked update does not fit the model")
        self._total += vector
        self._replies[client] = reply
        return reply

    def opened(self) -> dict[int, Trained]:
        model, summed = self._setup.initial_model, self._summed
        payload, mean = split_off(masks.decoded(self._total, self._starts), summed)
        packed, tensors = pack(payload), {name: to_bytes(array) for name, array in mean.items()}
        for reply in self._replies.values():
            counts = zip(self._counters, reply.counters, strict=True)
            own = tensors | {n: to_bytes(np.array(count, model[n].dtype)) for n, count in counts}
            reply.model, reply.payload = [own[name] for name in model], reply.payload | packed
        return self._replies
