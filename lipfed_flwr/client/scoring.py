"""Scoring a site's model on its test rows, and storing it once the run has ended."""

import json
import logging
from dataclasses import replace

import numpy as np
from torch import nn

from lipfed_flwr.client.turns import stored_state
from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.core import messages as keys
from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods.composition import has_site_models
from lipfed_flwr.storage.site_models import SiteModelFile, file_in_run
from lipfed_flwr.training.evaluation import logits_of
from lipfed_flwr.training.weights import get_weights, with_weights

NODE_FILE = "site-model.safetensors"


def score(run: Workspace, model: nn.Module, received: Payload) -> Payload:
    """Count examples and correct decisions per group, and decisions per label."""
    client, task = received[keys.CLIENT], run.task
    _, site = stored_state(run, received)
    examples = run.data.examples(client, "evaluate")
    logits = logits_of(with_weights(model, site.weights) if site.weights else model, examples)
    decisions = site.decide(logits)
    is_correct, groups = decisions == examples.labels, len(task.groups)
    scores: Payload = {
        "count": np.bincount(examples.groups, minlength=groups),
        "correct": np.bincount(examples.groups[is_correct], minlength=groups),
        "predicted": np.bincount(decisions, minlength=len(task.labels)),
    }
    if received.get(keys.IS_FINAL) and has_site_models(run.settings.method):
        _store(run, client, model, site)
        told = {} if run.budget else {"threshold": site.threshold, "notes": site.notes}
        if site.offsets is not None:
            was_correct = replace(site, offsets=None).decide(logits) == examples.labels
            changes = {"gained": is_correct & ~was_correct, "missed": was_correct & ~is_correct}
            for name, rows in changes.items():
                told[name] = np.bincount(examples.labels[rows], minlength=len(task.labels)).tolist()
        scores["site-model"] = json.dumps(told)
    return {keys.SCORES + name: value for name, value in scores.items()}


def _store(run: Workspace, client: int, model: nn.Module, site: SiteModel) -> None:
    file = SiteModelFile(run.task.clients[client], site, run.run_id, run.settings.rounds)
    if not run.is_deployed:
        file.write(file_in_run(run.settings.folder, client))
        return
    path = run.state(client).folder / NODE_FILE
    file.standing_alone(get_weights(model), run.settings.as_table(), run.task).write(path)
    logging.getLogger("flwr").info("This site's model is ready: lipfed predict %s INPUT", path)
