"""A site hands each request to its handler, and each reply to its policy."""

import sys
from typing import TYPE_CHECKING, Any

from lipfed_flwr.client import auditing
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client.policy import Policy
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.messages import Response
from lipfed_flwr.core.payload import view_of
from lipfed_flwr.core.requests import AuditRequest, RunRequest, read_request
from lipfed_flwr.core.types import Arrays
from lipfed_flwr.privacy.replies import Reply

if TYPE_CHECKING:
    from lipfed_flwr.client.workspace import Workspace
    from lipfed_flwr.data.examples import FederatedData


class Site:
    """Without a `node` it is simulated, and serves any client. `data` spares it from opening that."""

    def __init__(self, node: NodeConfig | None, data: "FederatedData | None" = None) -> None:
        self._node, self._data = node, data
        self._last: dict[str, Workspace] = {}

    def answer(self, request: RunRequest | AuditRequest, model: Arrays = ()) -> Reply:
        if isinstance(request, AuditRequest):
            if not self._node:
                raise RefusalError("it is simulated, and holds no scores. Use `lipfed audit`.")
            policy = Policy.for_audit(
                self._node, AuditSettings.model_validate_json(request.description)
            )
            return policy.passed(auditing.handle(policy, request))

        # An audit does without these slow imports.
        from lipfed_flwr.client.handlers import handle

        run = self._workspace(request.description)
        with run.policy.guarding_errors():
            return run.policy.passed(handle(run, request, model))

    def answer_several(self, messages: list[Response], are_stacked: bool) -> list[Reply]:
        from lipfed_flwr.client.handlers import handle_stack

        if self._node:
            raise RefusalError("it is one site, and takes one request at a time.")
        requests: list[Any] = [read_request(each.metrics) for each in messages]
        models = [each.tensors for each in messages]
        if not are_stacked:
            return [
                self.answer(r, [*map(view_of, m)]) for r, m in zip(requests, models, strict=True)
            ]
        run = self._workspace(requests[0].description)
        return [run.policy.passed(reply) for reply in handle_stack(run, requests, models)]

    def _workspace(self, description: str) -> "Workspace":
        from lipfed_flwr.client.workspace import Workspace

        if description not in self._last:
            self.forget()
            self._last[description] = Workspace(self._node, description, self._data)
        return self._last[description]

    def forget(self) -> None:
        """Free the examples of the last run, which would count as GPU memory in use."""
        self._last.clear()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
