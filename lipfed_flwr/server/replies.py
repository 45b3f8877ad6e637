"""Checking what clients send, before any of it is used. An impossible reply raises `ValueError`."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

import numpy as np

from lipfed_flwr.config.catalog import FEWEST_PEOPLE
from lipfed_flwr.core.messages import Response
from lipfed_flwr.core.payload import (
    CORRECT,
    CROSS_ENTROPY,
    asked_in,
    check_counts,
    check_sums,
    unpack,
    view_of,
)
from lipfed_flwr.core.requests import Score, Train
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices, Payload
from lipfed_flwr.data.fewest import rounded
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.methods.composition import load_parts, model_replies, sharing_of
from lipfed_flwr.methods.fedavg import SUMS_FOR_RULE, Setup
from lipfed_flwr.metrics.checking import one_clients_tally
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.privacy.replies import Prepared, Reply, Scored, Trained, scores_in

_MAX_BYTES_IN_MEMORY = 128 * 2**20


def read_prepared(response: Response, task: Task) -> Prepared:
    reply = Prepared.read(response)
    if not (check_counts(vars(reply), "group_sizes", len(task.groups)).any() or reply.rest):
        raise ValueError("it has no training examples")
    return reply


def finite_payload(reply: Reply) -> Payload:
    for name, value in (payload := unpack(reply.payload)).items():
        if np.asarray(value).dtype.kind == "f" and not np.isfinite(value).all():
            raise ValueError(f"'{name}' holds NaN or infinity")
    return payload


class Reader:
    """Reads the replies to a run's model. `trusts` leaves out the checks of their arrays."""

    def __init__(self, setup: Setup, trusts: bool = False) -> None:
        self.setup, self.layout = setup, layout_of(setup.task, setup.settings.positive)
        self._trusts = trusts

    def of(self, requests: Mapping[int, Train | Score]) -> Callable[[int, Response], Scored]:
        """Return what reads one exchange. Past 128 MB its models wait on disk, so any number fits."""
        file = cache(lambda: tempfile.TemporaryFile())  # noqa: SIM115
        held = 0

        def read(client: int, response: Response) -> Scored:
            nonlocal held
            if isinstance(request := requests[client], Score):
                return self.scored(response, request)
            reply = self.trained(response, request)
            held += sum(map(len, reply.model))
            if held > _MAX_BYTES_IN_MEMORY:
                places = [(file().seek(0, 2), file().write(tensor)) for tensor in reply.model]
                reply.model = _OnDisk(file(), places)
            return reply

        return read

    def scored(self, response: Response, request: Score) -> Scored:
        reply, settings = Scored.read(response), self.setup.settings
        is_counted = settings.is_tested or request.client >= len(self.setup.task.clients)
        reply.tally = self._tally(reply, response) if is_counted else None
        if settings.is_private and reply.spent is None:
            raise ValueError("it does not say what it has spent")
        return reply

    def trained(self, response: Response, request: Train) -> Trained:
        reply, total = Trained.read(response), int(self.setup.group_sizes[request.client].sum())
        # A run may have begun before its nodes rounded their counts.
        if response.num_examples not in (total, max(rounded(total, FEWEST_PEOPLE), FEWEST_PEOPLE)):
            raise ValueError(f"it counts {response.num_examples} examples, and at first {total}")
        if not self._trusts:
            if sharing_of(self.setup.settings.method) != "nothing" and not request.secure:
                self._check_model(response.tensors)
            self.payload(reply, request)
        reply.tally = self._tally(reply, response) if request.score else None
        reply.model = response.tensors
        return reply

    def payload(self, reply: Reply, request: Train) -> Payload:
        payload, setup = finite_payload(reply), self.setup
        _check_report(payload, asked_in(request.payload), setup.group_sizes[request.client])
        method, model = setup.settings.method, setup.initial_model
        # The methods' checks get stand-ins for the entries that are masked.
        masked = model_replies(method, model) if setup.settings.secure_aggregation else {}
        stand_ins = {key: model[name] for key, name in masked.items()}
        for part in load_parts(method):
            part.check_reply(payload | stand_ins, request.client, setup)
        return payload

    def _check_model(self, tensors: Sequence[bytes]) -> None:
        if len(tensors) != len(model := self.setup.initial_model):
            raise ValueError(f"its model has {len(tensors)} arrays, not {len(model)}")
        for (name, known), array in zip(model.items(), map(view_of, tensors), strict=True):
            if (array.shape, array.dtype) != (known.shape, known.dtype):
                raise ValueError(
                    f"{name} is {array.dtype} of shape {array.shape}, not {known.dtype} of {known.shape}"
                )
            if not np.isfinite(array).all():
                raise ValueError(f"{name} holds NaN or infinity")

    def _tally(self, reply: Scored, response: Response) -> Tally:
        if self._trusts:
            return Tally(**scores_in(response))
        tally, labels = one_clients_tally(scores_in(response), self.layout), len(self.layout.labels)
        lacking = tally.count.sum() - check_counts(vars(reply), "predicted", labels).sum()
        if lacking < 0 or (lacking and tally.fewest is None):
            raise ValueError("it counts other test examples than it made predictions for")
        if reply.site:
            reply.site.check(*(a.reshape(labels, -1).sum(1) for a in (tally.count, tally.correct)))
        return tally


def _check_report(payload: Payload, asked: set[str], sizes: Indices) -> None:
    if not asked & SUMS_FOR_RULE.keys():
        return
    check_counts(payload, "group-sizes", len(sizes), at_most=sizes)
    counts = check_counts(payload, "group-counts", len(sizes), at_most=sizes)
    if CROSS_ENTROPY in asked:
        check_sums(payload, "group-loss-sums", len(sizes))
        if not float(payload["loss"]) >= 0:
            raise ValueError("its loss is negative")
    if CORRECT in asked:
        check_sums(payload, "group-correct", len(sizes), at_most=counts)


@dataclass(frozen=True)
class _OnDisk(Sequence[bytes]):
    """The file has no name, and goes with the last reply that refers to it."""

    file: IO[bytes]
    places: list[tuple[int, int]]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start, size = self.places[index]
        self.file.seek(start)
        return self.file.read(size)
