"""The one NumPyClient. It hands each request to its handler, and each reply to its policy."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from pydantic import TypeAdapter

from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client.policy import Policy
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.payload import to_bytes, view_of
from lipfed_flwr.core.requests import AuditNames, AuditRequest, RunRequest, Several, read_request
from lipfed_flwr.core.several import SEVERAL, joined, separated
from lipfed_flwr.core.types import Arrays
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.data.scores import read_scores
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.privacy.replies import Named, Reply, Scored, Trained

Config = dict[str, Scalar]


class Site(NumPyClient):
    """Without a `node` it is simulated, and serves any client. `data` spares it from opening that.

    Flower's three calls differ in whether a model comes and goes. The config has the request.
    """

    def __init__(self, node: NodeConfig | None, data: FederatedData | None = None) -> None:
        self._node, self._data = node, data
        self._last_run: dict[str, Any] = {}

    def get_properties(self, config: Config) -> Config:
        return self.answer(read_request(config)).metrics

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        """Flower asks for a loss and a size, which the server works out from the counts."""
        return 0.0, 0, self.answer(read_request(config), parameters).metrics

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        if SEVERAL not in config:
            return _as_sent(self.answer(read_request(config), parameters))
        sent = map(_as_sent, self._answer_several(Several.model_validate(config)))
        replies = [(metrics, [*map(to_bytes, model)], size) for model, size, metrics in sent]
        return [], sum(size for *_, size in replies), {SEVERAL: joined(replies)}

    def answer(self, request: RunRequest | AuditRequest, model: Arrays = ()) -> Reply:
        if isinstance(request, AuditRequest):
            return self._audit(request)
        return self._answer_stack([request], model)[0]

    def forget(self) -> None:
        """Free the examples of the last run, which would count as GPU memory in use."""
        self._last_run.clear()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def _answer_several(self, request: Several) -> list[Reply]:
        if self._node:
            raise RefusalError("it is one site, and takes one request at a time.")
        messages = separated(request.several)
        if request.are_stacked:
            requests = [read_request(each.metrics) for each in messages]
            return self._answer_stack(requests, [*map(view_of, messages[0].tensors)])
        return [self.answer(read_request(m.metrics), [*map(view_of, m.tensors)]) for m in messages]

    def _answer_stack(self, requests: Sequence[Any], model: Arrays) -> list[Reply]:
        from lipfed_flwr.client import handlers  # an audit does without this slow import

        if (description := requests[0].description) not in self._last_run:
            self.forget()
            self._last_run[description] = handlers.open_run(self._node, description, self._data)
        run = self._last_run[description]
        with run.policy.guarding_errors():
            return [run.policy.passed(reply) for reply in handlers.handle(run, requests, model)]

    def _audit(self, request: AuditRequest) -> Reply:
        if not (node := self._node):
            raise RefusalError("it is simulated, and holds no scores. Use `lipfed audit`.")
        asked = AuditSettings.model_validate_json(request.description)
        policy, settings = Policy.for_audit(node, asked), node.applied_to(asked)
        console = Console(logging.getLogger("flwr").info)
        sites, found = read_scores(Path(str(settings.data)), settings, console, node=node.name)
        [rows], fewest = sites.values(), policy.hide_below
        if isinstance(request, AuditNames):
            problems = [*console.problems, *found]
            return policy.passed(Named(names=rows.names(fewest), problems=problems))
        layout = TypeAdapter(Layout).validate_json(request.layout)
        if fewest > 1:
            rows = rows.without_rare_labels(layout.labels, fewest)
        own, edges = replace(layout, clients=[node.name]), policy.score_edges(layout)
        return policy.passed(Scored(tally=rows.count(own, settings.threshold, edges, fewest)))


def _as_sent(reply: Reply) -> tuple[NDArrays, int, Config]:
    if isinstance(reply, Trained):
        return list(reply.model), reply.size, reply.metrics
    return [], 0, reply.metrics
