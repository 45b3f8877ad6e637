"""Checking what clients send, before any of it is used. An impossible reply raises `ValueError`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lipfed_flwr.core.messages import KEEPS_STATE, SCORE, SCORES, SPENT, Request, Response
from lipfed_flwr.core.payload import asked_in, check_counts, check_sums, unpack, view_of
from lipfed_flwr.core.site_model import SiteReport
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices, Payload
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.methods.composition import load_parts, sharing_of
from lipfed_flwr.methods.fedavg import SUMS_FOR_RULE, Setup
from lipfed_flwr.metrics.checking import one_clients_tally
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.training.statistics import CORRECT, CROSS_ENTROPY


@dataclass(frozen=True)
class Reply:
    """A client's checked answer in a round."""

    fit: Response | None = None
    """What a Strategy may see, so without the scores."""
    scores: tuple[Tally, Indices] | None = None
    """Its counts, and how often it predicted each label."""
    keeps_state: bool = False
    spent: float | None = None
    site: SiteReport | None = None


def read_properties(reply: Response, task: Task) -> Payload:
    properties = unpack(reply.metrics)
    if not check_counts(properties, "group-sizes", len(task.groups)).any():
        raise ValueError("it has no training examples")
    texts = {name: str(properties[name]) for name in ("device", "slower-because", "data-warnings")}
    return texts | {"group-sizes": properties["group-sizes"]}


def read_scores(reply: Response, setup: Setup) -> Reply:
    payload = unpack(reply.metrics)
    spent = float(payload[SPENT]) if setup.settings.is_private else None
    if spent is not None and not 0 <= spent < np.inf:
        raise ValueError(f"it has spent an epsilon of {spent}")
    (tally, predicted), told = _checked_scores(payload, setup), payload.get(SCORES + "site-model")
    if site := SiteReport.model_validate_json(told) if told else None:
        site.check(*(a.reshape(len(predicted), -1).sum(1) for a in (tally.count, tally.correct)))
    return Reply(scores=(tally, predicted), spent=spent, site=site)


def read_fit(reply: Response, request: Request, client: int, setup: Setup) -> Reply:
    if sharing_of(setup.settings.method) != "nothing":
        _check_model(reply.tensors, setup)
    sizes = setup.group_sizes[client]
    if reply.num_examples != sizes.sum():
        raise ValueError(
            f"it counts {reply.num_examples} examples, after {sizes.sum()} at the start"
        )
    check_finite(payload := unpack(reply.metrics))
    _check_report(payload, asked_in(request.config), sizes)
    for part in load_parts(setup.settings.method):
        part.check_reply(payload, client, setup)
    scores = _checked_scores(payload, setup) if request.config.get(SCORE) else None
    for_strategy = {
        key: value for key, value in reply.metrics.items() if not key.startswith("run.")
    }
    return Reply(replace(reply, metrics=for_strategy), scores, bool(payload[KEEPS_STATE]))


def check_finite(payload: Payload) -> None:
    for name, value in payload.items():
        if np.asarray(value).dtype.kind == "f" and not np.isfinite(value).all():
            raise ValueError(f"'{name}' holds NaN or infinity")


def _check_model(tensors: Sequence[bytes], setup: Setup) -> None:
    if len(tensors) != len(setup.initial_model):
        raise ValueError(f"its model has {len(tensors)} arrays, not {len(setup.initial_model)}")
    for (name, known), tensor in zip(setup.initial_model.items(), tensors, strict=True):
        array = view_of(tensor)
        if (array.shape, array.dtype) != (known.shape, known.dtype):
            raise ValueError(
                f"{name} is {array.dtype} of shape {array.shape}, not {known.dtype} of {known.shape}"
            )
        if not np.isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinity")


def _check_report(payload: Payload, asked: set[str], sizes: Any) -> None:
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


def _checked_scores(payload: Payload, setup: Setup) -> tuple[Tally, Indices]:
    scores = {key.removeprefix(SCORES): v for key, v in payload.items() if key.startswith(SCORES)}
    tally = one_clients_tally(scores, layout_of(setup.task, setup.settings.positive))
    predicted = check_counts(scores, "predicted", len(setup.task.labels))
    if tally.count.sum() != predicted.sum():
        raise ValueError("it counts other test examples than it made predictions for")
    return tally, predicted
