"""What a turn starts from, and what the client keeps of it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lipfed_flwr.client.scoring import class_weights, stored_state
from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.payload import asked_in, unpack
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.requests import ClosingStep, Measure, Train
from lipfed_flwr.core.types import Weights
from lipfed_flwr.data.views import Subset
from lipfed_flwr.methods.composition import load_parts, sharing_of
from lipfed_flwr.methods.recipe import STEPS, TO_SCORE, drawn_equally
from lipfed_flwr.storage.site_models import joined_state
from lipfed_flwr.training.hooks import Turn

if TYPE_CHECKING:
    from torch import nn


def begin_turn(run: Workspace, request: Train | Measure | ClosingStep, model: nn.Module) -> Turn:
    """`model` is the global one, and all that a private client releases is measured on that."""
    client, round, settings = request.client, request.round, run.settings
    received = unpack({k: v for k, v in request.payload.items() if not k.startswith(TO_SCORE)})
    steps, private = received.pop(STEPS, None), run.private_statistics(client)
    due = min(round, settings.rounds)  # a closing step has no budget of its own
    released = private.of_round(due, model, asked_in(received)) if private else None
    examples, held_out = run.examples.for_training(client)
    if sharing_of(settings.method) == "rows":
        examples = run.examples.pooled()
        if settings.site_weights == "equal":
            sizes = [len(run.examples.of(k, "train")) for k in range(len(run.task.clients))]
            examples = Subset(
                examples, drawn_equally(sizes, stream(settings.seed, "pooled", round))
            )
    state, site = stored_state(run, request)
    if not isinstance(request, ClosingStep):  # a closing step starts from the full learning rate
        settings = run.settings_in(round)
    task = run.models.task_of(model)
    turn = Turn(settings, task, client, round, model, examples, received, state, released)
    turn.site, turn.held_out, turn.class_weights = site, held_out, class_weights(run, request)
    turn.planned_steps = steps
    return turn


def state_after(turn: Turn) -> Weights:
    """Return all that the client has to keep."""
    site, parts = turn.site, load_parts(turn.settings.method)
    is_used = site.weights or site.offsets is not None or site.notes
    if is_used and not any(part.has_site_models for part in parts):
        raise RunError("the method changes a site's model, so it must set has_site_models = True.")
    if site.offsets is not None and np.shape(site.offsets) != (len(turn.task.labels),):
        raise RunError("a site's offsets must be one number per label.")
    is_own = sharing_of(turn.settings.method) == "nothing"  # otherwise the server sends it
    return joined_state(turn.state, site if is_own else replace(site, threshold=None))
