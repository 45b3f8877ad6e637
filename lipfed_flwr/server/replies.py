"""Checking what clients send, before any of it is used. An impossible reply raises `ValueError`."""

from collections.abc import Sequence

import numpy as np

from lipfed_flwr.config.catalog import FEWEST_PEOPLE
from lipfed_flwr.config.options import is_built_in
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
from lipfed_flwr.core.requests import Train
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices, Payload, Scalar
from lipfed_flwr.data.fewest import rounded
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.methods.composition import load_parts, sharing_of
from lipfed_flwr.methods.fedavg import SUMS_FOR_RULE, Setup
from lipfed_flwr.methods.summing import model_replies
from lipfed_flwr.metrics.checking import one_clients_tally
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.privacy.replies import Prepared, Scored, Trained, scores_in


def read_prepared(response: Response, task: Task) -> Prepared:
    reply = Prepared.read(response)
    if not (check_counts(vars(reply), "group_sizes", len(task.groups)).any() or reply.rest):
        raise ValueError("it has no training examples")
    return reply


def read_scored(response: Response, setup: Setup, is_held_out: bool = False) -> Scored:
    reply = Scored.read(response)
    reply.tally = None
    if is_held_out or setup.settings.is_tested:
        _add_tally(reply, response, setup)
    if setup.settings.is_private and reply.spent is None:
        raise ValueError("it does not say what it has spent")
    return reply


def read_trained(response: Response, request: Train, setup: Setup) -> Trained:
    is_checked = not _is_own_work(response, setup)
    if is_checked and sharing_of(setup.settings.method) != "nothing" and not request.secure:
        _check_model(response.tensors, setup)
    reply, sizes = Trained.read(response), setup.group_sizes[request.client]
    # A run may have begun before its nodes rounded their counts.
    if response.num_examples not in (
        total := int(sizes.sum()),
        max(rounded(total, FEWEST_PEOPLE), FEWEST_PEOPLE),
    ):
        raise ValueError(
            f"it counts {response.num_examples} examples, after {sizes.sum()} at the start"
        )
    if is_checked:
        check_payload(reply.payload, request, setup)
    reply.tally, reply.model = None, response.tensors
    if request.score:
        _add_tally(reply, response, setup)
    return reply


def _is_own_work(response: Response, setup: Setup) -> bool:
    """Checking a small client's reply takes longer than training it, and here no stranger made it."""
    return response.is_of_a_stack and is_built_in(setup.settings.method)


def check_payload(packed: dict[str, Scalar], request: Train, setup: Setup) -> Payload:
    check_finite(payload := unpack(packed))
    _check_report(payload, asked_in(request.payload), setup.group_sizes[request.client])
    method, model = setup.settings.method, setup.initial_model
    # The methods' checks get stand-ins for the entries that are masked.
    masked = model_replies(method, model) if setup.settings.secure_aggregation else {}
    stand_ins = {key: model[name] for key, name in masked.items()}
    for part in load_parts(method):
        part.check_reply(payload | stand_ins, request.client, setup)
    return payload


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


def _add_tally(reply: Scored, response: Response, setup: Setup) -> None:
    if _is_own_work(response, setup):
        reply.tally = Tally(**scores_in(response))
        return
    layout = layout_of(setup.task, setup.settings.positive)
    reply.tally = tally = one_clients_tally(scores_in(response), layout)
    lacking = tally.count.sum() - check_counts(vars(reply), "predicted", len(layout.labels)).sum()
    if lacking < 0 or (lacking and tally.fewest is None):
        raise ValueError("it counts other test examples than it made predictions for")
    if reply.site:
        by_label = (a.reshape(len(layout.labels), -1).sum(1) for a in (tally.count, tally.correct))
        reply.site.check(*by_label)
