"""A client's work on a PyTorch model: training it for a round, and measuring it."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
from torch import nn

from lipfed_flwr.client.node_config import PART_OF_ROSTER
from lipfed_flwr.client.torch_workspace import TorchWorkspace
from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.core.errors import RefusalError, RunError
from lipfed_flwr.core.payload import CORRECT, CROSS_ENTROPY, asked_in, pack
from lipfed_flwr.core.requests import Measure, Train, Validate
from lipfed_flwr.core.types import Payload, Weights
from lipfed_flwr.data.fewest import rounded
from lipfed_flwr.methods.composition import load_parts, model_replies
from lipfed_flwr.methods.fedavg import SUMS_FOR_RULE
from lipfed_flwr.methods.method import Method
from lipfed_flwr.privacy.accounting import mechanism_for
from lipfed_flwr.privacy.ledger import Values
from lipfed_flwr.privacy.masks import Terms, digest_of, split_off
from lipfed_flwr.privacy.replies import Reply, Validated
from lipfed_flwr.storage.checkpoints import ClientState
from lipfed_flwr.training.evaluation import EVALUATION_BATCH_SIZE, outcomes
from lipfed_flwr.training.hooks import Turn, stacked
from lipfed_flwr.training.loop import Loop, seed_torch
from lipfed_flwr.training.private.steps import Mechanism, PrivateSteps
from lipfed_flwr.training.stack import can_be_stacked, train_together
from lipfed_flwr.training.statistics import MIN_SHARED_SIZE
from lipfed_flwr.training.weights import (
    all_finite,
    get_weights,
    trainable_names,
    update_weights,
    with_weights,
)


def take_turns(
    run: Workspace, request: Train, turns: Sequence[Turn]
) -> list[tuple[Weights, Payload]]:
    """Train one turn or a stack of them, and return each one's trained model and reply."""
    assert isinstance(run, TorchWorkspace)
    first, parts, is_stack = turns[0], load_parts(run.settings.method), len(turns) > 1
    assert not (is_stack and run.policy.trains_privately)
    seed_torch(first)
    own = _load_own_parameters(first, parts)  # a method that has any is not stacked
    share_model = is_stack and turns[1].model is first.model
    with stacked(turns if share_model else ()):
        replies = [_statistics_for_rule(turn) for turn in turns]
        hooks = [[part(turn) for part in parts] for turn in turns]
        # A user's method may just have changed its model so that it cannot be stacked.
        if share_model or (is_stack and all(can_be_stacked(turn.model) for turn in turns)):
            trained = train_together(turns, hooks)
        else:
            trained = []
            for turn, of_turn in zip(turns, hooks, strict=True):
                if is_stack:  # so that each draws what it would have drawn alone
                    seed_torch(turn)
                trained.append(_train_alone(run, request, turn, of_turn))
        first.site.weights |= split_off(trained[0], own)[0]
        for reply, of_turn in zip(replies, hooks, strict=True):
            for hook in of_turn:
                reply |= hook.reply()
            for hook in of_turn:
                hook.after_training()
    run.check_still_frozen(first.model)
    return list(zip(trained, replies, strict=True))


def _train_alone(run: Workspace, request: Train, turn: Turn, hooks: Sequence[Method]) -> Weights:
    if run.policy.trains_privately:
        _train_privately(run, request, turn, hooks)
    elif all(hook.trains_locally for hook in hooks):
        return Loop(turn, hooks).train()
    return get_weights(turn.model)


def measure(run: Workspace, request: Measure, model: nn.Module) -> Reply:
    """Return what a turn's reply would tell of the received model. Nothing trains or is kept."""
    seed_torch(turn := run.begin_turn(request, model))
    _load_own_parameters(turn, parts := load_parts(run.settings.method))
    reply = _statistics_for_rule(turn)
    for part in parts:
        reply |= part(turn).reply()
    _, statistics = split_off(reply, model_replies(run.settings.method, model.state_dict()))
    return Reply(payload=pack(statistics))


def validate(run: Workspace, request: Validate, model: nn.Module) -> Validated:
    """Return the mean cross-entropy of the site's model on its validation rows, unless they are few."""
    if not run.settings.patience:
        raise RefusalError("without patience it has set no validation rows aside.")
    examples = run.examples(request.client, "validation")
    people = len(examples if examples.people is None else np.unique(examples.people))
    if len(examples) < MIN_SHARED_SIZE or people < run.policy.hide_below:
        return Validated()
    own, weights = run.stored(request)[1].weights, run.class_weights(request)
    model = with_weights(model, own) if own else model
    losses = outcomes(model, examples.in_order(EVALUATION_BATCH_SIZE)).losses.astype(np.float64)
    factors = 1 if weights is None else weights[examples.labels]
    if not np.isfinite(loss := float((factors * losses).mean())):
        raise RunError(f"its validation loss is {loss}. Lower learning-rate.")
    return Validated(loss=loss)


def _load_own_parameters(turn: Turn, parts: Sequence[type[Method]]) -> list[str]:
    own = [name for part in parts for name in part.own_parameters(turn.model)]
    update_weights(turn.model, split_off(turn.site.weights, own)[0])
    return own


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


def _train_privately(run: Workspace, request: Train, turn: Turn, hooks: Sequence[Method]) -> None:
    """Train under `dp-model-epsilon`. A node does so once for each round, whatever it is asked."""
    if request.steps_done:  # a closing step may have trained the site's own model without noise
        raise RefusalError("a private turn cannot start from the state after a closing step.")
    mechanism = _paid_for(run, turn)
    if run.node:
        _train_once(run, request, turn, hooks, mechanism)
    else:  # a simulated turn repeats exactly
        key = turn.random("private steps").bytes(32)
        PrivateSteps(mechanism, turn, hooks, key).take_steps()
    if not all_finite(get_weights(turn.model).values()):
        raise RunError("the trained model is not finite. Lower learning-rate.")


def _paid_for(run: Workspace, turn: Turn) -> Mechanism:
    """The first turn charges the whole budget, and fixes the steps that it pays for."""
    settings, statistics = run.settings, run.private_statistics(turn.client)
    assert statistics is not None
    budget, size = statistics.budget, int(statistics.sizes.sum())
    # Under another method, a site's own model could become the one to send.
    asked = {"method": settings.method, "planned_steps": turn.planned_steps}
    stored = run.ledger(turn.client).release(
        "model",
        budget.model,
        lambda: asked | asdict(mechanism_for(settings, size, turn.planned_steps)),
        budget.delta,
    )
    began_with = {name: stored.pop(name) for name in asked}
    mechanism = Mechanism(**stored)
    if began_with != asked or not 1 <= turn.round <= mechanism.rounds:
        raise RefusalError(
            f"its dp-model-epsilon pays for {mechanism.rounds} rounds of {mechanism.steps} steps "
            f"of {began_with['method']}, and this turn is none of those. Start a new run."
        )
    return mechanism


def _train_once(
    run: Workspace, request: Train, turn: Turn, hooks: Sequence[Method], mechanism: Mechanism
) -> None:
    ledger = run.ledger(turn.client)
    name, start = f"model, round {turn.round}", get_weights(turn.model)
    kept = ClientState(run.state(turn.client).folder / "private-turns")
    terms = request.secure and Terms.model_validate_json(request.secure)
    summed_with = digest_of(terms.model_dump(include={"members", "weights"}) if terms else {})

    def store() -> Values:
        trained = get_weights(turn.model)
        kept.save(turn.round, {n: trained[n] for n in trainable_names(turn.model)}, turn.round - 1)
        return {"sum": summed_with}

    if not ledger.has(name):
        turn.own_seed = secrets.randbits(128)  # or one more record would shift known augmentations
        PrivateSteps(mechanism, turn, hooks, secrets.token_bytes(32)).take_steps()
    # Of two requests at once, only the first to get here is stored, and both send that.
    if ledger.release(name, 0, store)["sum"] != summed_with and run.sum_rules:
        run.sum_rules.allow(PART_OF_ROSTER, "this round's update was in a sum of other weights")
    update_weights(turn.model, start | kept.after(turn.round))
    turn.steps = mechanism.steps
