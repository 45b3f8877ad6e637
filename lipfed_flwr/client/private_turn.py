"""A client's training under `dp-model-epsilon`: what it charges, and what it keeps for a retry."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict

from lipfed_flwr.client.node_config import PART_OF_ROSTER
from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.core.errors import RefusalError, RunError
from lipfed_flwr.core.requests import Train
from lipfed_flwr.privacy.accounting import mechanism_for
from lipfed_flwr.privacy.ledger import Values
from lipfed_flwr.privacy.masks import Terms, digest_of
from lipfed_flwr.storage.checkpoints import ClientState
from lipfed_flwr.training.hooks import TrainingHooks, Turn
from lipfed_flwr.training.private.steps import Mechanism, PrivateSteps
from lipfed_flwr.training.weights import all_finite, get_weights, trainable_names, update_weights


def train_privately(
    run: Workspace, request: Train, turn: Turn, hooks: Sequence[TrainingHooks]
) -> None:
    """Train `turn.model` in place. A node does so once for each round, whatever it is asked."""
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
    run: Workspace, request: Train, turn: Turn, hooks: Sequence[TrainingHooks], mechanism: Mechanism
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
