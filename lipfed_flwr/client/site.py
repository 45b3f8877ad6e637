"""A site hands each request to its handler, and each reply to its policy."""

import sys
from typing import TYPE_CHECKING

from lipfed_flwr.client import auditing
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client.policy import Policy
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.requests import AuditRequest, RunRequest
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

        # These import PyTorch, which an audit does without.
        from lipfed_flwr.client.handlers import handle
        from lipfed_flwr.client.workspace import Workspace

        if not (run := self._last.get(request.description)):
            self.forget()
            run = Workspace(self._node, request.description, self._data)
            self._last[request.description] = run
        with run.policy.guarding_errors():
            return run.policy.passed(handle(run, request, model))

    def forget(self) -> None:
        """Free the examples of the last run, which would count as GPU memory in use."""
        self._last.clear()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
