"""How the server sees its clients, and the ways in which one can fail to answer."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from flwr.common import EvaluateIns, FitIns, GetPropertiesIns
from flwr.server.client_proxy import ClientProxy

from lipfed_flwr.core.errors import RunError

Request = GetPropertiesIns | FitIns | EvaluateIns


class Cause(Enum):
    REFUSED = auto()
    """Its settings, its data or its operator's limits forbid the run."""
    RAISED = auto()
    REJECTED = auto()
    """It replied with something impossible."""
    LATE = auto()
    LOST = auto()


@dataclass(frozen=True)
class Fault:
    """What came in place of a reply. `reason` goes on from "Client X failed: "."""

    cause: Cause
    reason: str

    @property
    def may_pass(self) -> bool:
        return self.cause in (Cause.LATE, Cause.LOST)


class WorkerDiedError(RunError):
    """Flower never replaces a dead Ray worker, so the engine has to start again."""


class Nodes(Protocol):
    """The clients, numbered from 0."""

    is_simulated: bool

    def proxy(self, client: int) -> ClientProxy:
        """Return the handle that a Strategy gets. Its `cid` is the client's number."""

    def ask(
        self, requests: Mapping[int, Request], seconds: float | None
    ) -> Iterator[tuple[int, Any | Fault]]:
        """Yield each client's reply or fault as it comes. After `seconds`, the rest are late."""

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        """Return once all these clients can be reached, or the time is up."""
