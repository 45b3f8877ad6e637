"""A client's work on the model: its turn in a round."""

from typing import cast

import numpy as np
from torch import nn

from lipfed_flwr.client.masked_turn import HISTORY, MaskedTurn
from lipfed_flwr.client.scoring import score
from lipfed_flwr.client.turn_state import begin_turn, state_after
from lipfed_flwr.client.workspace import Workspace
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
from lipfed_flwr.training.hooks import Turn
from lipfed_flwr.training.loop import seed_torch, train_to_finite
from lipfed_flwr.training.weights import get_weights, update_weights, with_weights


def train(run: Workspace, request: Train, model: nn.Module) -> Trained:
    is_shared = sharing_of(run.settings.method) != "nothing"
    if run.sum_rules and not request.secure:
        run.sum_rules.allow_plain("the request is not for a secure sum")
    scored = score(run, request, _to_score(request, model)) if request.score else Scored()
    turn = begin_turn(run, request, model)
    secure = MaskedTurn(run, request, turn) if request.secure and is_shared else None
    turn.state.pop(HISTORY, None)

    def trained() -> Trained:
        weights, payload = take_turn(turn)
        if state := state_after(turn):
            state |= {HISTORY: np.array(list(secure.exchange.encode()))} if secure else {}
            run.state(turn.client).save(turn.round, state, request.last_turn, request.best_turn)
        if secure:
            return secure.masked(weights, payload, keeps_state=bool(state))
        sent = list(weights.values()) if is_shared else []
        return Trained(model=sent, payload=pack(payload), keeps_state=bool(state))

    reply = secure.once(trained) if secure else trained()
    reply.size = run.shared_sizes(turn.client).total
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


def take_turn(turn: Turn) -> tuple[Weights, Payload]:
    """Train for a round, and return the trained model and the reply."""
    seed_torch(turn)
    parts, own = _load_own_parameters(turn)
    reply = _statistics_for_rule(turn)
    hooks = [part(turn) for part in parts]
    if all(part.trains_locally for part in parts):
        train_to_finite(turn, hooks, turn.planned_steps)
    trained = get_weights(turn.model)
    turn.site.weights |= {name: trained[name] for name in own}
    for hook in hooks:
        reply |= hook.reply()
    for hook in hooks:
        hook.after_training()
    return trained, reply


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
