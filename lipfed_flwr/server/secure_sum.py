"""A round under secure aggregation. The server rule gets the sites' mean as each one's update."""

import secrets
from collections.abc import Mapping

import numpy as np

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.messages import Response
from lipfed_flwr.core.payload import pack, to_bytes, unpack, view_of
from lipfed_flwr.core.requests import Measure, Score, Train
from lipfed_flwr.core.types import Floats, Payload
from lipfed_flwr.methods.composition import model_replies, site_instructions
from lipfed_flwr.privacy import masks
from lipfed_flwr.privacy.masks import Terms, counters_in, digest_of, split_off
from lipfed_flwr.privacy.replies import Reply, Scored, Trained
from lipfed_flwr.server.attendance import Attendance
from lipfed_flwr.server.replies import Reader
from lipfed_flwr.server.strategy import StrategyRunner


def ask_for_sum(
    requests: Mapping[int, Train | Score],
    round: int,
    attendance: Attendance,
    reader: Reader,
    runner: StrategyRunner,
) -> dict[int, Scored]:
    """A sum that lacks a site is noise. So under a quorum the others train again without it."""
    fits = {k: request for k, request in sorted(requests.items()) if isinstance(request, Train)}
    scorings = {k: request for k, request in requests.items() if isinstance(request, Score)}
    measured: dict[int, Payload] = {client: {} for client in fits}
    if runner.weighs_by_replies:
        fields = Measure.model_fields.keys() - {"ask"}
        asked = {k: Measure(**{n: getattr(fit, n) for n in fields}) for k, fit in fits.items()}
        measured = attendance.ask(asked, lambda k, r: reader.payload(Reply.read(r), fits[k]), round)
    members, scores = list(measured), dict[int, Scored]()
    while members or scorings:
        masked = {client: fits[client] for client in members}
        if members:
            weights = runner.summed_weights(round, {k: measured[k] for k in members})
            terms = {"secure": _terms(masked, weights, reader.setup.settings.method)}
            masked = {k: request.model_copy(update=terms) for k, request in masked.items()}
        total = _Sum(reader, masked | scorings)
        replies = attendance.ask(masked | scorings, total.read, round)
        scores |= {k: replies[k] for k in scorings if k in replies}
        if members and replies.keys() >= masked.keys():
            return dict(sorted((scores | total.opened()).items()))
        members, scorings = [client for client in members if client in replies], {}
    return scores


def _terms(fits: Mapping[int, Train], weights: Floats, method: str) -> str:
    names = site_instructions(method)
    own, common = zip(*(split_off(unpack(f.payload), names) for f in fits.values()), strict=True)
    first, *others = fits.values()
    if len(set(map(digest_of, common))) > 1 or any(f.tensors != first.tensors for f in others):
        raise RunError(
            "the method sends the sites different things, which a secure sum turns into noise. "
            "Send all the same model, and list the entries that differ in site_instructions."
        )
    return Terms(
        nonce=secrets.token_hex(16),
        members=list(fits),
        weights=(weights / weights.sum(axis=1, keepdims=True)).tolist(),
        instructions=list(map(digest_of, own)),
        same_history=all(fit.last_turn == first.last_turn for fit in others),
    ).model_dump_json()


class _Sum:
    """Adds each vector up as it comes, so that any number of sites fits in memory."""

    def __init__(self, reader: Reader, requests: Mapping[int, Train | Score]) -> None:
        self._reader, self._requests, self._model = reader, requests, reader.setup.initial_model
        self._counters = counters_in(self._model)
        self._like = model_replies(reader.setup.settings.method, self._model)
        self._replies: dict[int, Trained] = {}

    def read(self, client: int, response: Response) -> Scored:
        if isinstance(request := self._requests[client], Score):
            return self._reader.scored(response, request)
        reply = self._reader.trained(response, request)
        [vector], reply.model = map(view_of, response.tensors), ()
        if not self._replies:
            model = dict(zip(self._model, map(view_of, request.tensors), strict=True))
            self._starts = masks.starts_of(model, {key: self._like[key] for key in reply.summed})
            self._summed = reply.summed
            self._total = np.zeros(masks.length_for(self._starts), masks.WORD)
        found = vector.dtype, vector.shape, reply.summed, len(reply.counters)
        if found != (masks.WORD, self._total.shape, self._summed, len(self._counters)):
            raise ValueError("its masked update does not fit the model")
        self._total += vector
        self._replies[client] = reply
        return reply

    def opened(self) -> dict[int, Trained]:
        model = self._model
        payload, mean = split_off(masks.decoded(self._total, self._starts), self._summed)
        packed, tensors = pack(payload), {name: to_bytes(array) for name, array in mean.items()}
        for reply in self._replies.values():
            counts = zip(self._counters, reply.counters, strict=True)
            own = tensors | {n: to_bytes(np.array(count, model[n].dtype)) for n, count in counts}
            reply.model, reply.payload = [own[name] for name in model], reply.payload | packed
        return self._replies
