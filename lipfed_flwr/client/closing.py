"""A client's closing steps, after the last round."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lipfed_flwr.client.turn_state import begin_turn, state_after
from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.core.payload import pack
from lipfed_flwr.core.requests import ClosingStep
from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.types import Payload
from lipfed_flwr.data.fewest import Fewest
from lipfed_flwr.data.views import Subset
from lipfed_flwr.methods.composition import load_parts, sharing_of
from lipfed_flwr.privacy.replies import Reply
from lipfed_flwr.training.hooks import Turn, stacked
from lipfed_flwr.training.threshold import DEVIATIONS, binned, threshold_for

if TYPE_CHECKING:
    from torch import nn


def take_closing_steps(
    run: Workspace, requests: Sequence[ClosingStep], model: nn.Module
) -> list[Reply]:
    """Several are the same step of a stack's clients, under a built-in method."""
    first, turns = requests[0], [begin_turn(run, request, model) for request in requests]
    if not run.is_exact:
        from lipfed_flwr.training.loop import seed_torch

        seed_torch(turns[0])
    part = None if first.part is None else load_parts(run.settings.method)[first.part]
    if part is None:
        payloads = [_fit_threshold(run, turn) for turn in turns]
    elif len(turns) == 1:
        payloads = [part(turns[0]).closing_step(first.step)]
    else:
        with stacked(turns):
            payloads = part._closing_steps([part(turn) for turn in turns], first.step)
    for turn, request in zip(turns, requests, strict=True):
        done = request.steps_done
        run.state(turn.client).closing.save(done + 1, state_after(turn), done)
    return [Reply(payload=pack(payload)) for payload in payloads]


def _fit_threshold(run: Workspace, turn: Turn) -> Payload:
    """Count the positive training rows by score, under the site's model and the global one."""
    assert turn.settings.sensitivity is not None
    examples = run.examples.of(turn.client, "train")
    positives = Subset(examples, np.flatnonzero(examples.labels == turn.positive))
    few = Fewest(run.policy.hide_below, positives.people)
    shared = turn.logits(turn.model, positives)
    own = turn.logits(turn.site_model(), positives) if turn.site.weights else shared
    scores = {"site": turn.site.scores(own, turn.positive)}
    if sharing_of(turn.settings.method) == "nothing":
        turn.site.threshold = threshold_for(
            turn.settings.sensitivity, binned(scores["site"], None, few)
        )
        return {}
    scores["global"] = SiteModel().scores(shared, turn.positive)
    reply: Payload = {}
    for name, each in scores.items():
        reply[name], reply[name + DEVIATIONS] = binned(each, run.policy.score_bins, few)
    return reply
