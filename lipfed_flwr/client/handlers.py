"""The answer to each request of a run. Several requests are those of a simulation's stack.

An exact method does without PyTorch, so what needs that is imported late.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lipfed_flwr.client.failures import without_data
from lipfed_flwr.client.masked_turn import HISTORY, MaskedTurn
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client.scoring import bin_positives, score
from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.config import catalog
from lipfed_flwr.config.options import is_built_in
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.payload import pack, view_of
from lipfed_flwr.core.requests import ClosingStep, Prepare, Score, SurveyData, Train, Validate
from lipfed_flwr.core.types import Arrays, Payload, Weights
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.methods.composition import has_site_models, load_parts
from lipfed_flwr.methods.exact.sums import SCALE, SiteFit
from lipfed_flwr.methods.exact.terms import Terms
from lipfed_flwr.methods.recipe import TO_SCORE
from lipfed_flwr.privacy.masks import LIMIT
from lipfed_flwr.privacy.replies import Prepared, Reply, Scored, Surveyed, Trained
from lipfed_flwr.storage.site_models import joined_state
from lipfed_flwr.training.hooks import Turn, stacked
from lipfed_flwr.training.weights import get_weights, with_weights

Update = tuple[Weights, Payload]


@without_data()
def open_run(
    node: NodeConfig | None, description: str, data: FederatedData | None = None
) -> Workspace:
    run = RunDescription.model_validate_json(description)
    if catalog.is_exact(run.settings.method):
        return Workspace(node, run, data)
    from lipfed_flwr.client.torch_workspace import TorchWorkspace

    return TorchWorkspace(node, run, data)


def handle(run: Workspace, requests: Sequence[Any], arrays: Arrays) -> Sequence[Reply]:
    if isinstance(first := requests[0], SurveyData):
        return [survey(run)]
    if run.is_held_out(first.client):
        run.policy.check_held_out(first)
    if isinstance(first, Prepare):
        return [prepare(run, first)]
    if run.node:  # it may have been restarted on other data
        run.check_data_is_unchanged(first.client)
    model = run.model(arrays)
    match first:
        case Train():
            return train(run, requests, model)
        case Score():
            return score(run, requests, model)
        case ClosingStep():
            return take_closing_step(run, requests, model)
    from lipfed_flwr.client.turns import measure, validate

    if isinstance(first, Validate):
        return [validate(run, first, model)]
    return [measure(run, first, model)]


def survey(run: Workspace) -> Surveyed:
    assert run.node is not None
    [found] = run.source().surveys()
    found.site = found.site or run.node.name
    return Surveyed(survey=found)


def prepare(run: Workspace, request: Prepare) -> Prepared:
    if run.node:  # in a simulation the server has checked the data, and has stored the model
        if request.first_model:
            run.store_first_model(request.first_model)
        run.source().check(run.task)
    run.check_data_is_unchanged(request.client)
    groups, total = ([], 0) if run.is_held_out(request.client) else run.sizes(request.client)
    device, slower_because = run.described_device
    return Prepared(
        group_sizes=groups,
        rest=total - sum(groups),
        device=device,
        slower_because=slower_because,
        problems=run.console.problems,
    )


def train(run: Workspace, requests: Sequence[Train], model: Any) -> list[Trained]:
    first = requests[0]
    if run.sum_rules and not first.secure:
        run.sum_rules.allow_plain("the request is not for a secure sum")
    # A user's method may read or change its model, so in a stack each client has its own.
    has_own = len(requests) > 1 and not is_built_in(run.settings.method)
    turns = [run.begin_turn(each, deepcopy(model) if has_own else model) for each in requests]
    masks: list[MaskedTurn | None] = []
    for request, turn in zip(requests, turns, strict=True):
        history = turn.state.pop(HISTORY, None)
        is_masked = request.secure and run.federates
        masks.append(MaskedTurn(run, request, turn, history) if is_masked else None)

    if run.is_exact:
        fit = SiteFit(model, turns[0].examples)
        to_score, work = fit.own.weights, partial(_sums, run, first, turns[0], fit)
    else:
        from lipfed_flwr.client.turns import take_turns

        to_score, work = _last_rounds_model(first), partial(take_turns, run, first, turns)
    scored = [Scored()] * len(requests)
    if first.score:
        scored = score(run, requests, with_weights(model, to_score) if to_score else model)

    def trained() -> list[Trained]:
        return [_reply(run, *each) for each in zip(requests, turns, masks, work(), strict=True)]

    replies = [masks[0].once(lambda: trained()[0])] if run.node and masks[0] else trained()
    for request, reply, scores in zip(requests, replies, scored, strict=True):
        _, reply.size = run.sizes(request.client)
        reply.tally, reply.predicted = scores.tally, scores.predicted
    return replies


def _last_rounds_model(request: Train) -> Weights:
    """Return the entries in which it differs from the model to train from."""
    sent: Payload = {k: v for k, v in request.payload.items() if k.startswith(TO_SCORE)}
    return {key.removeprefix(TO_SCORE): view_of(array) for key, array in sent.items()}


def _sums(run: Workspace, request: Train, turn: Turn, fit: SiteFit) -> list[Update]:
    """An exact method's update is the sums for its next step."""
    assert run.task.table
    _, size = run.sizes(turn.client)
    sums = fit.sums(Terms(run.task.table) if turn.round == 1 else None)._asdict()
    update = get_weights(turn.model) | {name: each * (SCALE / size) for name, each in sums.items()}
    if request.secure and (squares := update["information"].diagonal()).max() > LIMIT:
        name = Terms(run.task.table).names[squares.argmax() % (1 + run.task.table.width)]
        raise RunError(
            f"some of its values of '{name}' lie too far from the usual ones for a secure sum. "
            "Correct them, or take that column's logarithm."
        )
    return [(update, {})]


def _reply(
    run: Workspace, request: Train, turn: Turn, mask: MaskedTurn | None, update: Update
) -> Trained:
    weights, payload = update
    if state := _state_after(run, turn):
        state |= {HISTORY: np.array(list(mask.exchange.encode()))} if mask else {}
        run.state(turn.client).save(turn.round, state, request.last_turn, request.best_turn)
    if mask:
        return mask.masked(weights, payload, keeps_state=bool(state))
    sent = list(weights.values()) if run.federates else []
    return Trained(model=sent, payload=pack(payload), keeps_state=bool(state))


def take_closing_step(run: Workspace, requests: Sequence[ClosingStep], model: Any) -> list[Reply]:
    first, turns = requests[0], [run.begin_turn(request, model) for request in requests]
    if not run.is_exact:
        from lipfed_flwr.training.loop import seed_torch

        seed_torch(turns[0])
    if first.part is None:
        payloads = [bin_positives(run, turn) for turn in turns]
    else:
        part = load_parts(run.settings.method)[first.part]
        if len(turns) == 1:
            payloads = [part(turns[0]).closing_step(first.step)]
        else:
            with stacked(turns):
                payloads = part._closing_steps([part(turn) for turn in turns], first.step)
    for turn, request in zip(turns, requests, strict=True):
        done = request.steps_done
        run.state(turn.client).closing.save(done + 1, _state_after(run, turn), done)
    return [Reply(payload=pack(payload)) for payload in payloads]


def _state_after(run: Workspace, turn: Turn) -> Weights:
    """Return all that the client has to keep. A threshold comes from the server, if it has a say."""
    site = turn.site
    is_used = site.weights or site.offsets is not None or site.notes
    if is_used and not has_site_models(run.settings.method):
        raise RunError("the method changes a site's model, so it must set has_site_models = True.")
    if site.offsets is not None and np.shape(site.offsets) != (len(turn.task.labels),):
        raise RunError("a site's offsets must be one number per label.")
    return joined_state(turn.state, replace(site, threshold=None) if run.federates else site)
