"""A deployed node's part in an audit. It sends names and counts, and imports no PyTorch."""

import logging
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from lipfed_flwr.client.policy import Policy
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.requests import AuditNames, AuditRequest
from lipfed_flwr.data.scores import read_scores
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.privacy.replies import Named, Scored


def handle(policy: Policy, request: AuditRequest) -> Named | Scored:
    assert policy.node is not None
    settings = policy.node.applied_to(AuditSettings.model_validate_json(request.description))
    console = Console(logging.getLogger("flwr").info)
    sites, found = read_scores(Path(str(settings.data)), settings, console, node=policy.node.name)
    [rows] = sites.values()
    if isinstance(request, AuditNames):
        names = rows.names(policy.hide_below)
        names.span = names.span if policy.score_bins != 0 else None
        return Named(names=names, problems=[*console.problems, *found])
    layout = TypeAdapter(Layout).validate_json(request.layout)
    own = replace(layout, clients=[policy.node.name])
    if (fewest := policy.hide_below) > 1:
        rows = rows.without_rare_labels(layout.labels, fewest)
    return Scored(tally=rows.count(own, settings.threshold, policy.score_edges(layout), fewest))
