"""A client's work on the model: its turn in a round."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import cast

import numpy as np
from torch import nn

from lipfed_flwr.client.masked_turn import HISTORY, MaskedTurn
from lipfed_flwr.client.private_turn import train_privately
from lipfed_flwr.client.scoring import score, score_together
from lipfed_flwr.client.turn_state import begin_turn, state_after
from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.config.options import is_built_in
from lipfed_flwr.core.payload import CORRECT, CROSS_ENTROPY, asked_in, pack, view_of
from lipfed_flwr.core.requests import Measure, Train
from lipfed_flwr.core.types import Payload, Weights
from lipfed_flwr.data.fewest import rounded
from lipfed_flwr.methods.composition import load_parts, sharing_of
from lipfed_flwr.methods.fedavg import SUMS_FOR_RULE
from lipfed_flwr.methods.method import Method
from lipfed_flwr.methods.recipe import TO_SCORE
from lipfed_flwr.methods.summing import model_replies
from lipfed_flwr.privacy.replies import Reply, Scored, Trained
from lipfed_flwr.privacy.terms import split_off
from lipfed_flwr.training.hooks import Turn, stacked
from lipfed_flwr.training.loop import seed_torch, train_to_finite
from lipfed_flwr.training.stack import can_be_stacked, train_together
from lipfed_flwr.training.weights import get_weights, update_weights, with_weights


def train(run: Workspace, request: Train, model: nn.Module) -> Trained:
    if run.sum_rules and not request.secure:
        run.sum_rules.allow_plain("the request is not for a secure sum")
    scored = score(run, request, _to_score(request, model)) if request.score else Scored()
    turn, secure = _begin(run, request, model)

    def trained() -> Trained:
        private = partial(train_privately, run, request) if run.policy.trains_privately else None
        weights, payload = take_turn(turn, private)
        run.models.check_still_frozen(model)
        return _reply(run, request, turn, secure, weights, payload)

    return _completed(run, request, secure.once(trained) if secure else trained(), scored)


def train_stack(run: Workspace, requests: Sequence[Train], model: nn.Module) -> list[Trained]:
    """Do as `train` for simulated clients that got the same model, in one step for all."""
    assert not run.policy.trains_privately
    first, method = requests[0], run.settings.method
    scored = [Scored()] * len(requests)
    if first.score:
        scored = score_together(run, requests, _to_score(first, model))
    # A user's method may read or change its model, so there each client has its own.
    is_shared = is_built_in(method)
    begun = [_begin(run, each, model if is_shared else deepcopy(model)) for each in requests]
    turns, parts = [turn for turn, _ in begun], load_parts(method)
    seed_torch(turns[0])
    with stacked(turns if is_shared else ()):
        statistics = [_statistics_for_rule(turn) for turn in turns]
        hooks = [[part(turn) for part in parts] for turn in turns]
        if not (is_shared or all(can_be_stacked(turn.model) for turn in turns)):
            return [train(run, request, deepcopy(model)) for request in requests]
        trained = train_together(turns, hooks, [turn.planned_steps for turn in turns])
        payloads = [own | _ended(each) for own, each in zip(statistics, hooks, strict=True)]
    return [
        _completed(
            run, request, _reply(run, request, *begun[k], trained[k], payloads[k]), scored[k]
        )
        for k, request in enumerate(requests)
    ]


def _begin(run: Workspace, request: Train, model: nn.Module) -> tuple[Turn, MaskedTurn | None]:
    turn = begin_turn(run, request, model)
    is_secure = request.secure and sharing_of(run.settings.method) != "nothing"
    secure = MaskedTurn(run, request, turn) if is_secure else None
    turn.state.pop(HISTORY, None)
    return turn, secure


def _reply(
    run: Workspace,
    request: Train,
    turn: Turn,
    secure: MaskedTurn | None,
    weights: Weights,
    payload: Payload,
) -> Trained:
    if state := state_after(turn):
        state |= {HISTORY: np.array(list(secure.exchange.encode()))} if secure else {}
        run.state(turn.client).save(turn.round, state, request.last_turn, request.best_turn)
    if secure:
        return secure.masked(weights, payload, keeps_state=bool(state))
    sent = [] if sharing_of(run.settings.method) == "nothing" else list(weights.values())
    return Trained(model=sent, payload=pack(payload), keeps_state=bool(state))


def _completed(run: Workspace, request: Train, reply: Trained, scored: Scored) -> Trained:
    reply.size = run.shared_sizes(request.client).total
    reply.tally, reply.predicted = scored.tally, scored.predicted
    return reply


def measure(run: Workspace, request: Measure, model: nn.Module) -> Reply:
    """Return what a turn's reply would tell of the received model. Nothing trains or is kept."""
    seed_torch(turn := begin_turn(run, request, model))
    parts, reply = _load_own_parameters(turn)[0], _statistics_for_rule(turn)
    for part in parts:
        reply |= part(turn).reply()
    _, statistics = split_off(reply, model_replies(turn.settings.method, model.state_dict()))
    return Reply(payload=pack(statistics))


def _to_score(request: Train, model: nn.Module) -> nn.Module:
    """Return the last round's model, which may differ from the one to train from."""
    sent = {key: value for key, value in request.payload.items() if key.startswith(TO_SCORE)}
    arrays = {key.removeprefix(TO_SCORE): view_of(cast(bytes, sent[key])) for key in sent}
    return with_weights(model, arrays) if arrays else model


def take_turn(
    turn: Turn, private: Callable[[Turn, Sequence[Method]], None] | None = None
) -> tuple[Weights, Payload]:
    """Train for a round, and return the trained model and the reply."""
    seed_torch(turn)
    parts, own = _load_own_parameters(turn)
    reply = _statistics_for_rule(turn)
    hooks = [part(turn) for part in parts]
    if private:
        private(turn, hooks)
    elif all(part.trains_locally for part in parts):
        train_to_finite(turn, hooks, turn.planned_steps)
    trained = get_weights(turn.model)
    turn.site.weights |= {name: trained[name] for name in own if name in trained}  # or frozen
    return trained, reply | _ended(hooks)


def _ended(hooks: Sequence[Method]) -> Payload:
    reply: Payload = {}
    for hook in hooks:
        reply |= hook.reply()
    for hook in hooks:
        hook.after_training()
    return reply


def _load_own_parameters(turn: Turn) -> tuple[list[type[Method]], list[str]]:
    parts = load_parts(turn.settings.method)
    own = [name for part in parts for name in part.own_parameters(turn.model)]
    update_weights(turn.model, {n: a for n, a in turn.site.weights.items() if n in own})
    return parts, own


def _statistics_for_rule(turn: Turn) -> Payload:
    """Return what `Update` offers to a server rule with `needs_losses` or `needs_accuracies`."""
    asked = [name for name in SUMS_FOR_RULE if name in asked_in(turn.received)]
    if not asked:
        return {}
    if released := turn.released:
        sizes = counts = released.counts
        sums = {name: released.means[name] * counts for name in asked}
        loss = released.client_means.get(CROSS_ENTROPY)
    else:
        losses = turn.received_model_losses()
        sizes, counts = rounded(losses.size, losses.least) * losses.shared, losses.told
        sums = {
            CROSS_ENTROPY: losses.as_told(losses.loss_sum),
            CORRECT: losses.as_told(losses.correct).round(),  # or its fraction would tell the count
        }
        loss = losses.client_mean(losses.loss_sum) if CROSS_ENTROPY in asked else None
    report: Payload = {"group-sizes": sizes, "group-counts": counts}
    report |= {SUMS_FOR_RULE[name]: sums[name] for name in asked}
    return report if loss is None else report | {"loss": loss}
