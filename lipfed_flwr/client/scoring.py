"""Scoring a site's model on its test rows, and storing it once the run has ended."""

from __future__ import annotations

import json
import logging
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from scipy.special import softmax

from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.config.catalog import DATASETS
from lipfed_flwr.core.errors import InputError, RefusalError, RunError
from lipfed_flwr.core.requests import ModelRequest, Score, Train, Validate
from lipfed_flwr.core.site_model import SiteModel, SiteReport
from lipfed_flwr.core.types import Floats, Indices, Marks, Payload, Weights
from lipfed_flwr.data.examples import Examples, Split
from lipfed_flwr.methods.composition import has_site_models, sharing_of
from lipfed_flwr.metrics.hiding import MANY, count_for_sending
from lipfed_flwr.metrics.people import people_by
from lipfed_flwr.metrics.tally import Tally, counted
from lipfed_flwr.privacy.replies import Scored, Validated
from lipfed_flwr.storage.site_models import SiteModelFile, file_at_node, file_in_run, split_state
from lipfed_flwr.storage.trained_on import file_checksums, remember
from lipfed_flwr.training.class_weights import balanced_weights
from lipfed_flwr.training.linear import Linear
from lipfed_flwr.training.statistics import MIN_SHARED_SIZE
from lipfed_flwr.training.weights import get_logits, get_weights, with_weights

if TYPE_CHECKING:
    from torch import nn


def stored_state(run: Workspace, request: ModelRequest) -> tuple[Weights, SiteModel]:
    """Return the methods' state and the site's model, from the point that the request names."""
    state, site = Weights(), SiteModel()
    if steps := request.steps_done:
        state, site = split_state(run.state(request.client).closing.after(steps))
    elif request.last_turn:
        state, site = split_state(run.state(request.client).after(request.last_turn))
    if site.threshold is None:
        is_sent = request.threshold is not None
        site.threshold = request.threshold if is_sent else run.settings.fixed_threshold
    return state, site


def class_weights(run: Workspace, request: ModelRequest) -> Floats | None:
    """Return the federation's or, if the site trains alone, its own."""
    if run.settings.class_weight == "balanced" and sharing_of(run.settings.method) == "nothing":
        sizes = run.examples.for_training(request.client)[0].group_sizes(len(run.task.groups))
        return balanced_weights(sizes[None], len(run.task.labels))
    return request.class_weights


def score_together(
    run: Workspace, requests: Sequence[Score | Train], model: nn.Module
) -> list[Scored]:
    """Do as `score` for simulated clients that got the same model."""
    from lipfed_flwr.training.evaluation import outcomes_of_each

    sites = [stored_state(run, request)[1] for request in requests]
    if any(site.weights for site in sites) or not run.settings.is_tested:
        return [score(run, request, model) for request in requests]
    layout = run.layout
    examples = [run.examples.of(request.client, "evaluate") for request in requests]
    whole = [(each, np.arange(len(each))) for each in examples]
    found = outcomes_of_each(model, whole, requests[0].model_round)
    if isinstance(requests[0], Score) and requests[0].in_full:
        return [score(run, r, model, own.logits) for r, own in zip(requests, found, strict=True)]
    decisions = np.concatenate(
        [site.decide(own.logits, layout.positive) for site, own in zip(sites, found, strict=True)]
    )
    rows = _Rows(run, examples)
    arrays = (tally := rows.counted(decisions)).arrays().items()
    return [
        _scored(run, request, Tally(**{name: a[k : k + 1] for name, a in arrays}), predicted)
        for k, (request, predicted) in enumerate(
            zip(requests, rows.told(tally, decisions), strict=True)
        )
    ]


class _Rows:
    """The scored rows of one site, or of several in a row."""

    def __init__(self, run: Workspace, sites: Sequence[Examples]) -> None:
        self.layout = replace(run.layout, clients=[""] * len(sites))
        self.fewest = run.policy.hide_below
        self.with_small = not run.node and len(run.task.clients) + len(run.task.held_out) >= MANY
        self.sites = np.repeat(np.arange(len(sites)), [len(each) for each in sites])
        self.groups, self.people = np.concatenate([each.groups for each in sites]), None
        if any(each.people is not None for each in sites):
            self.people = np.concatenate(
                [np.arange(len(each)) if each.people is None else each.people for each in sites]
            )

    def counted(self, decisions: Indices, scores: Floats | None = None, **how: Any) -> Tally:
        rows = self.sites, self.groups, decisions, scores, self.people
        return count_for_sending(
            self.layout, *rows, fewest=self.fewest, with_small=self.with_small, **how
        )

    def told(self, tally: Tally, labels: Indices, rows: Marks | bool = True) -> list[list[Any]]:
        """Count each site's rows in subgroups that are sent, by label. None stands for a few people."""
        is_shown, shape = tally.count[self.sites, self.groups] > 0, self.layout.shape[:2]
        rows, keys = rows & is_shown, self.sites * shape[1] + labels
        own = None if self.people is None else self.people[rows]
        people = people_by(keys[rows], own, math.prod(shape)).reshape(shape)
        is_few = (people > 0) & (people < self.fewest)
        if tally.fewest is not None:  # a hidden label's zero would pass for a fact
            is_few |= counted(keys[is_shown], shape) == 0
        return np.where(is_few, np.array(None), counted(keys[rows], shape)).tolist()  # type: ignore[no-any-return]


def _scored(
    run: Workspace, request: Score | Train, tally: Tally | None, predicted: list[Any]
) -> Scored:
    reply = Scored(tally=tally, predicted=[n or 0 for n in predicted])
    if isinstance(request, Score) and run.policy.budget:
        reply.spent = run.policy.spent(run.run_id, run.state(request.client).folder)
    return reply


def score(
    run: Workspace, request: Score | Train, model: nn.Module, logits: Floats | None = None
) -> Scored:
    """Count the decisions of the site's model. A run's last scoring also bins its scores."""
    client, (_, site) = request.client, stored_state(run, request)
    is_last, trains = isinstance(request, Score) and request.in_full, not run.is_held_out(client)
    if run.settings.is_tested or not trains:
        reply, changes = _counted(run, request, model, site, logits, is_last)
    else:
        reply, changes = _scored(run, request, None, []), {}
    if is_last and trains and not run.node and not DATASETS[run.settings.dataset].is_public:
        _remember_data(run, client)
    if is_last and trains and has_site_models(run.settings.method):
        _store(run, client, model, site)
        report = {"notes": site.notes, "threshold": site.threshold} | changes
        reply.site = SiteReport.model_validate_json(json.dumps(report, default=np.generic.item))
    return reply


def _counted(
    run: Workspace,
    request: Score | Train,
    model: nn.Module,
    site: SiteModel,
    logits: Floats | None,
    is_last: bool,
) -> tuple[Scored, Payload]:
    """Return the counts, and the cases that the site's offsets have gained and missed."""
    layout = run.layout
    examples = run.examples.of(request.client, "evaluate")
    if logits is None:
        own = with_weights(model, site.weights) if site.weights else model
        logits = get_logits(own, examples, request.model_round)
    decisions = site.decide(logits, layout.positive)
    edges = run.policy.score_edges(layout) if is_last else None
    scores = None if edges is None else softmax(logits.astype(np.float64), axis=1)
    rows = _Rows(run, [examples])
    resample = is_last and run.policy.sends_resamples
    tally = rows.counted(decisions, scores, edges=edges, resample=resample)
    reply = _scored(run, request, tally, rows.told(tally, decisions)[0])
    if not is_last or site.offsets is None:
        return reply, {}
    unshifted = replace(site, offsets=None).decide(logits, layout.positive)
    was_right, is_right = unshifted == examples.labels, decisions == examples.labels
    changed = {"gained": is_right & ~was_right, "missed": was_right & ~is_right}
    return reply, {name: rows.told(tally, examples.labels, own)[0] for name, own in changed.items()}


def _remember_data(run: Workspace, client: int) -> None:
    """A private run keeps nothing of single rows, and an audit would never meet shifted ones."""
    own, files, sides = run.settings, set[str](), dict[str, Examples]()
    is_shifted = own.noise_std or own.blur_std or own.contrast or own.resolution
    if not (own.is_private or is_shifted):
        sides = {side: run.data.examples(client, side) for side in get_args(Split)}
    if client == 0 and own.data and (run.task.table or not sides) and not run.task.held_out:
        with suppress(OSError, InputError):  # the data may be gone by now
            files = file_checksums(str(own.data))
    remember(run.state(client).folder, run.task, files, sides)


def validate(run: Workspace, request: Validate, model: nn.Module) -> Validated:
    """Return the mean cross-entropy of the site's model on its validation rows, unless they are few."""
    from lipfed_flwr.training.evaluation import EVALUATION_BATCH_SIZE, outcomes

    if not run.settings.patience:
        raise RefusalError("without patience it has set no validation rows aside.")
    examples = run.examples.of(request.client, "validation")
    people = len(examples if examples.people is None else np.unique(examples.people))
    if len(examples) < MIN_SHARED_SIZE or people < run.policy.hide_below:
        return Validated()
    own, weights = stored_state(run, request)[1].weights, class_weights(run, request)
    model = with_weights(model, own) if own else model
    losses = outcomes(model, examples.in_order(EVALUATION_BATCH_SIZE)).losses.astype(np.float64)
    factors = 1 if weights is None else weights[examples.labels]
    if not np.isfinite(loss := float((factors * losses).mean())):
        raise RunError(f"its validation loss is {loss}. Lower learning-rate.")
    return Validated(loss=loss)


def _store(run: Workspace, client: int, model: nn.Module | Linear, site: SiteModel) -> None:
    if run.node or sharing_of(run.settings.method) == "nothing":
        # No global model lies beside this file to supply the rest.
        site = replace(site, weights=run.models.frozen | site.weights)
    file = SiteModelFile(run.task.clients[client], site, run.run_id, run.settings.rounds)
    if not run.node:
        file.write(file_in_run(run.settings.folder, client))
        return
    path = file_at_node(run.state(client).folder, run.settings.rounds)
    shared = model.state_dict if isinstance(model, Linear) else get_weights(model)
    file.standing_alone(shared, run.settings.as_table(), run.task).write(path)
    logging.getLogger("flwr").info(
        "This site's model is ready: lipfed predict %s INPUT", shlex.quote(str(path))
    )
