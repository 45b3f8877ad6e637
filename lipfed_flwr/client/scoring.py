"""Scoring a site's model on its test rows, and storing it once the run has ended."""

from __future__ import annotations

import json
import logging
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, get_args

import numpy as np
from scipy.special import softmax

from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.core.errors import InputError, RefusalError, RunError
from lipfed_flwr.core.requests import ModelRequest, Score, Train, Validate
from lipfed_flwr.core.site_model import SiteModel, SiteReport
from lipfed_flwr.core.types import Floats, Marks, Payload, Weights
from lipfed_flwr.data.examples import Examples, Split
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.methods.composition import has_site_models, sharing_of
from lipfed_flwr.metrics.hiding import count_for_sending
from lipfed_flwr.metrics.people import people_by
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
    store, steps = run.state(request.client), request.steps_done
    state, site = split_state(
        store.closing.after(steps) if steps else store.after(request.last_turn)
    )
    if site.threshold is None:
        is_sent = request.threshold is not None
        site.threshold = request.threshold if is_sent else run.settings.fixed_threshold
    return state, site


def class_weights(run: Workspace, request: ModelRequest) -> Floats | None:
    """Return the federation's or, if the site trains alone, its own."""
    if sharing_of(run.settings.method) == "nothing" and run.settings.class_weight == "balanced":
        sizes = run.examples.for_training(request.client)[0].group_sizes(len(run.task.groups))
        return balanced_weights(sizes[None], len(run.task.labels))
    return request.class_weights


def score(run: Workspace, request: Score | Train, model: nn.Module) -> Scored:
    """Count the decisions of the site's model. A run's last scoring also bins its scores."""
    client, layout = request.client, layout_of(run.task, run.settings.positive)
    is_last, (_, site) = isinstance(request, Score) and request.in_full, stored_state(run, request)
    examples = run.examples.of(client, "evaluate")
    own = with_weights(model, site.weights) if site.weights else model
    logits = get_logits(own, examples, request.model_round)
    decisions = site.decide(logits, layout.positive)
    edges = run.policy.score_edges(layout) if is_last else None
    tally = count_for_sending(
        replace(layout, clients=[""]),
        np.zeros_like(examples.groups),
        examples.groups,
        decisions,
        None if edges is None else softmax(logits.astype(np.float64), axis=1),
        examples.people,
        fewest=run.policy.hide_below,
        edges=edges,
        resample=is_last and run.policy.sends_resamples,
    )
    is_shown = tally.count[0, examples.groups] > 0

    def told(labels: np.ndarray, rows: Marks) -> list[int | None]:
        """Count the rows of the subgroups that are sent, by label. None stands for a few people."""
        rows, size = rows & is_shown, len(layout.labels)
        people = people_by(
            labels[rows], None if examples.people is None else examples.people[rows], size
        )
        is_few = (people > 0) & (people < run.policy.hide_below)
        if tally.fewest is not None:  # a hidden label's zero would pass for a fact
            is_few |= np.bincount(labels[is_shown], minlength=size) == 0
        counts = np.bincount(labels[rows], minlength=size).tolist()
        return [None if few else n for few, n in zip(is_few, counts, strict=True)]

    reply = Scored(tally=tally, predicted=[n or 0 for n in told(decisions, is_shown)])
    if isinstance(request, Score):
        reply.spent = run.policy.spent(run.run_id, run.state(client).folder)
    if is_last and not run.node and run.settings.dataset in ("table", "images"):
        _remember_data(run, client)
    if is_last and has_site_models(run.settings.method):
        _store(run, client, model, site)
        report: Payload = {"notes": site.notes, "threshold": site.threshold}
        if site.offsets is not None:
            unshifted = replace(site, offsets=None).decide(logits, layout.positive)
            was_right, is_right = unshifted == examples.labels, decisions == examples.labels
            changed = {"gained": is_right & ~was_right, "missed": was_right & ~is_right}
            report |= {name: told(examples.labels, rows) for name, rows in changed.items()}
        reply.site = SiteReport.model_validate_json(json.dumps(report, default=np.generic.item))
    return reply


def _remember_data(run: Workspace, client: int) -> None:
    """A private run keeps nothing of single rows, and an audit would never meet shifted ones."""
    own, files, sides = run.settings, set[str](), dict[str, Examples]()
    is_shifted = own.noise_std or own.blur_std or own.contrast or own.resolution
    if not (own.is_private or is_shifted):
        sides = {side: run.data.examples(client, side) for side in get_args(Split)}
    if client == 0 and (run.task.table or not sides):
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
    losses = outcomes(model, examples.in_order(EVALUATION_BATCH_SIZE)).losses.double().numpy()
    factors = 1 if weights is None else weights[examples.labels]
    if not np.isfinite(loss := float((factors * losses).mean())):
        raise RunError(f"its validation loss is {loss}. Lower learning-rate.")
    return Validated(loss=loss)


def _store(run: Workspace, client: int, model: nn.Module | Linear, site: SiteModel) -> None:
    backbone = run.models.backbone
    if backbone and (run.node or sharing_of(run.settings.method) == "nothing"):
        # No global model lies beside this file to supply the rest.
        site = replace(site, weights=backbone.weights | site.weights)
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
