"""Scoring a site's model on its test rows, and storing it once the run has ended."""

import json
import logging
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from scipy.special import softmax

from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.config.catalog import DATASETS
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.requests import Score, Train
from lipfed_flwr.core.site_model import SiteModel, SiteReport
from lipfed_flwr.core.types import Floats, Indices, Marks, Payload
from lipfed_flwr.data.examples import Examples, Split
from lipfed_flwr.data.fewest import Fewest
from lipfed_flwr.data.views import Subset
from lipfed_flwr.methods.composition import has_site_models
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.hiding import MANY
from lipfed_flwr.metrics.people import people_by
from lipfed_flwr.metrics.tally import Tally, counted
from lipfed_flwr.privacy.replies import Scored
from lipfed_flwr.storage.site_models import SiteModelFile, file_at_node, file_in_run
from lipfed_flwr.storage.trained_on import file_checksums, remember
from lipfed_flwr.training.hooks import Turn
from lipfed_flwr.training.threshold import DEVIATIONS, binned, threshold_for
from lipfed_flwr.training.weights import get_logits, get_weights, with_weights


def score(run: Workspace, requests: Sequence[Score | Train], model: Any) -> list[Scored]:
    """Count the decisions of each client's own model."""
    first, clients = requests[0], [request.client for request in requests]
    sites = [run.stored(request)[1] for request in requests]
    is_last = isinstance(first, Score) and first.in_full
    trains = not run.is_held_out(first.client)
    if trains and not run.settings.is_tested:
        found = [(Scored(), Payload()) for _ in requests]
    else:
        examples = [run.examples(client, "evaluate") for client in clients]
        logits = _logits(model, sites, examples, first.model_round)
        if is_last:
            found = [_in_full(run, *each) for each in zip(sites, examples, logits, strict=True)]
        else:
            found = [(reply, {}) for reply in _counts(run, sites, examples, logits)]

    for client, site, (reply, changes) in zip(clients, sites, found, strict=True):
        if isinstance(first, Score) and run.policy.budget:
            reply.spent = run.ledger(client).spent()
        if is_last and trains and not run.node and not DATASETS[run.settings.dataset].is_public:
            _remember_data(run, client)
        if is_last and trains and has_site_models(run.settings.method):
            _store(run, client, model, site)
            report = {"notes": site.notes, "threshold": site.threshold} | changes
            reply.site = SiteReport.model_validate_json(json.dumps(report, default=np.generic.item))
    return [reply for reply, _ in found]


def _logits(
    model: Any, sites: list[SiteModel], examples: list[Examples], round: int
) -> list[Floats]:
    if len(sites) == 1 or any(site.weights for site in sites):
        models = (with_weights(model, site.weights) if site.weights else model for site in sites)
        return [get_logits(own, each, round) for own, each in zip(models, examples, strict=True)]
    from lipfed_flwr.training.evaluation import outcomes_of_each  # it imports PyTorch

    whole = [(each, np.arange(len(each))) for each in examples]
    return [own.logits for own in outcomes_of_each(model, whole, round)]


def _counts(
    run: Workspace, sites: list[SiteModel], examples: list[Examples], logits: list[Floats]
) -> list[Scored]:
    each = [site.decide(own, run.layout.positive) for site, own in zip(sites, logits, strict=True)]
    rows = _Counted(run, examples, np.concatenate(each))
    arrays = rows.tally.arrays().items()
    return [
        Scored(tally=Tally(**{name: a[k : k + 1] for name, a in arrays}), predicted=predicted)
        for k, predicted in enumerate(rows.predicted)
    ]


def _in_full(
    run: Workspace, site: SiteModel, examples: Examples, logits: Floats
) -> tuple[Scored, Payload]:
    """Also bin the scores, and count the cases that the site's offsets have gained and missed."""
    decisions, edges = site.decide(logits, run.layout.positive), run.policy.score_edges(run.layout)
    scores = None if edges is None else softmax(logits.astype(np.float64), axis=1)
    resample = run.policy.sends_resamples
    rows = _Counted(run, [examples], decisions, scores, edges=edges, resample=resample)
    reply = Scored(tally=rows.tally, predicted=rows.predicted[0])
    if site.offsets is None:
        return reply, {}
    unshifted = replace(site, offsets=None).decide(logits, run.layout.positive)
    was_right, is_right = unshifted == examples.labels, decisions == examples.labels
    changed = {"gained": is_right & ~was_right, "missed": was_right & ~is_right}
    return reply, {name: rows.by_label(examples.labels, own)[0] for name, own in changed.items()}


class _Counted:
    """The scored rows of one site, or of several in a row, counted as they may be sent."""

    def __init__(
        self,
        run: Workspace,
        sites: Sequence[Examples],
        decisions: Indices,
        scores: Floats | None = None,
        **how: Any,
    ) -> None:
        layout, self._fewest = replace(run.layout, clients=[""] * len(sites)), run.policy.hide_below
        self._sites = np.repeat(np.arange(len(sites)), [len(each) for each in sites])
        groups, self._people = np.concatenate([each.groups for each in sites]), None
        if any(each.people is not None for each in sites):
            self._people = np.concatenate(
                [np.arange(len(each)) if each.people is None else each.people for each in sites]
            )
        rows = self._sites, groups, decisions, scores, self._people
        small = not run.node and len(run.task.clients) + len(run.task.held_out) >= MANY
        self.tally = count_rows(layout, *rows, fewest=self._fewest, with_small=small, **how)
        self._is_shown, self._shape = self.tally.count[self._sites, groups] > 0, layout.shape[:2]
        self.predicted = [[count or 0 for count in own] for own in self.by_label(decisions)]

    def by_label(self, labels: Indices, rows: Marks | bool = True) -> Any:
        """Count each site's rows in subgroups that are sent. None stands for a few people."""
        shape = self._shape
        rows, keys = rows & self._is_shown, self._sites * shape[1] + labels
        own = None if self._people is None else self._people[rows]
        people = people_by(keys[rows], own, math.prod(shape)).reshape(shape)
        is_few = (people > 0) & (people < self._fewest)
        if self.tally.fewest is not None:  # a hidden label's zero would pass for a fact
            is_few |= counted(keys[self._is_shown], shape) == 0
        return np.where(is_few, np.array(None), counted(keys[rows], shape)).tolist()


def bin_positives(run: Workspace, turn: Turn) -> Payload:
    """For a threshold, count the positive training rows by score, under each model."""
    assert turn.settings.sensitivity is not None
    examples = run.examples(turn.client, "train")
    positives = Subset(examples, np.flatnonzero(examples.labels == turn.positive))
    few = Fewest(run.policy.hide_below, positives.people)
    shared = turn.logits(turn.model, positives)
    own = turn.logits(turn.site_model(), positives) if turn.site.weights else shared
    scores = {"site": turn.site.scores(own, turn.positive)}
    if not run.federates:
        bins = binned(scores["site"], None, few)
        turn.site.threshold = threshold_for(turn.settings.sensitivity, bins)
        return {}
    scores["global"] = SiteModel().scores(shared, turn.positive)
    reply: Payload = {}
    for name, each in scores.items():
        reply[name], reply[name + DEVIATIONS] = binned(each, run.policy.score_bins, few)
    return reply


def _remember_data(run: Workspace, client: int) -> None:
    """A private run keeps nothing of single rows, and an audit would never meet shifted ones."""
    own, files, sides = run.settings, set[str](), dict[str, Examples]()
    is_shifted = own.noise_std or own.blur_std or own.contrast or own.resolution
    if not (own.is_private or is_shifted):
        sides = {side: run.rows(client, side) for side in get_args(Split)}
    if client == 0 and own.data and (run.task.table or not sides) and not run.task.held_out:
        with suppress(OSError, InputError):  # the data may be gone by now
            files = file_checksums(str(own.data))
    remember(run.state(client).folder, run.task, files, sides)


def _store(run: Workspace, client: int, model: Any, site: SiteModel) -> None:
    if run.node or not run.federates:  # no global model lies beside this file to supply the rest
        site = replace(site, weights=run.frozen | site.weights)
    file = SiteModelFile(run.task.clients[client], site, run.run_id, run.settings.rounds)
    if not run.node:
        file.write(file_in_run(run.settings.folder, client))
        return
    path = file_at_node(run.state(client).folder, run.settings.rounds)
    shared = model.state_dict if run.is_exact else get_weights(model)
    file.standing_alone(shared, run.settings.as_table(), run.task).write(path)
    logging.getLogger("flwr").info(
        "This site's model is ready: lipfed predict %s INPUT", shlex.quote(str(path))
    )
