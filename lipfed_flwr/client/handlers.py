"""Which function answers each request of a run, and the two that come before the first round."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from lipfed_flwr.client.closing import take_closing_steps
from lipfed_flwr.client.scoring import score, score_together, validate
from lipfed_flwr.client.sums_turn import send_sums
from lipfed_flwr.client.workspace import Sizes, Workspace
from lipfed_flwr.config.options import is_built_in
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.payload import view_of
from lipfed_flwr.core.requests import (
    ClosingStep,
    Prepare,
    RunRequest,
    Score,
    SurveyData,
    Train,
    Validate,
)
from lipfed_flwr.core.types import Arrays
from lipfed_flwr.methods.flower_rules import PROXIMAL_MU
from lipfed_flwr.methods.recipe import TO_SCORE
from lipfed_flwr.privacy.replies import Prepared, Reply, Surveyed


def handle(run: Workspace, request: RunRequest, arrays: Arrays) -> Reply:
    if isinstance(request, SurveyData):
        return survey(run)
    if run.is_held_out(request.client):
        _check_can_be_held_out(run, request)
    if isinstance(request, Prepare):
        return prepare(run, request)
    if run.node:  # it may have been restarted on other data
        run.check_data_is_unchanged(request.client)
    model = run.models.with_weights(arrays)
    match request:
        case Train() if run.is_exact:
            return send_sums(run, request, model)
        case Score():
            return score(run, request, model)
        case Validate():
            return validate(run, request, model)
        case ClosingStep():
            return take_closing_steps(run, [request], model)[0]
    from lipfed_flwr.client.turns import measure, train  # these import PyTorch

    return (
        train(run, request, model) if isinstance(request, Train) else measure(run, request, model)
    )


def handle_stack(
    run: Workspace, requests: Sequence[RunRequest], models: Sequence[Sequence[bytes]]
) -> list[Reply]:
    """Answer simulated clients. Those that are asked the same of the same model work together."""
    from lipfed_flwr.client.turns import train_stack

    together: Any = {Train: train_stack, Score: score_together, ClosingStep: take_closing_steps}
    alike: dict[object, list[int]] = defaultdict(list)
    for place, (request, model) in enumerate(zip(requests, models, strict=True)):
        to_score = (value for key, value in request.payload.items() if key.startswith(TO_SCORE))
        alike[(type(request), *model, *to_score) if _can_join(run, request) else place].append(
            place
        )
    replies: dict[int, Reply] = {}
    for places in alike.values():
        own, arrays = [requests[k] for k in places], [*map(view_of, models[places[0]])]
        if len(own) == 1:
            replies[places[0]] = handle(run, own[0], arrays)
        else:
            answer = together[type(own[0])]
            replies |= zip(places, answer(run, own, run.models.with_weights(arrays)), strict=True)
    return [replies[place] for place in range(len(requests))]


def _can_join(run: Workspace, request: RunRequest) -> bool:
    match request:
        case Train():
            return not request.payload.get(PROXIMAL_MU)
        case Score():
            return True
    return isinstance(request, ClosingStep) and is_built_in(run.settings.method)


def _check_can_be_held_out(run: Workspace, request: RunRequest) -> None:
    if not isinstance(request, Prepare | Score):
        raise RefusalError("it is held out, so it only scores the model.")
    if run.node and run.node.dp_limit is not None:
        raise RefusalError(
            "it has a dp-limit, and a held-out site gives exact counts on all its rows. Hold out "
            "other sites (hold-out-sites)."
        )


def survey(run: Workspace) -> Surveyed:
    assert run.node is not None
    [found] = run.open_source().surveys()
    found.site = found.site or run.node.name
    return Surveyed(survey=found)


def prepare(run: Workspace, request: Prepare) -> Prepared:
    if run.node:  # in a simulation the server has checked the data, and has stored the model
        if request.first_model:
            run.models.store_first_model(request.first_model)
        run.data.source.check(run.task)
    run.check_data_is_unchanged(request.client)
    trains = not run.is_held_out(request.client)
    sizes = run.shared_sizes(request.client) if trains else Sizes(np.zeros(0, np.int64), 0)
    device, slower_because = run.models.described_device
    return Prepared(
        group_sizes=sizes.groups.tolist(),
        rest=sizes.total - int(sizes.groups.sum()),
        device=device,
        slower_because=slower_because,
        problems=run.console.problems,
    )
