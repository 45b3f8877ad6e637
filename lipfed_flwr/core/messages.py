"""What travels between the server and its clients. Only the code at either end knows Flower's types."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from textwrap import indent

from pydantic import BaseModel

from lipfed_flwr.core.errors import MachineError
from lipfed_flwr.core.types import Scalar

OWN = "run."
"""Starts the entries of a config or of metrics that no method sees."""


def methods_part(entries: Mapping[str, Scalar]) -> dict[str, Scalar]:
    return {key: value for key, value in entries.items() if not key.startswith(OWN)}


class Kind(Enum):
    """Flower's type of message. The node answers a hello, and its NumPyClient all others."""

    HELLO = "query"
    GET_PROPERTIES = "get_properties"
    FIT = "train"
    EVALUATE = "evaluate"


@dataclass
class Response:
    """A reply as it arrives, before it is read and checked."""

    metrics: dict[str, Scalar]
    tensors: Sequence[bytes] = ()
    num_examples: int = 0


class Hello(BaseModel):
    """Who a node is. It answers this without opening any data."""

    site: str
    partition: int | None
    num_partitions: int | None
    is_simulated: bool
    version: str
    dataset: str | None = None
    """`table` or `images`, if it has data of its own."""
    roster: str | None = None
    """The fingerprint of the roster that it has pinned."""
    allows_plain: bool = False
    """Whether it consents to runs without secure aggregation."""
    gpu_share: float = 0
    workers_by_cpus: int = 0
    """In a simulation, what Ray gives a worker and how many fit. Flower hides both from apps."""


class Cause(Enum):
    REFUSED = auto()
    """Its settings, its data or its operator's limits forbid the run."""
    RAISED = auto()
    MACHINE = auto()
    """Its disk or its GPU let it down, and would do so again."""
    REJECTED = auto()
    """It replied with something impossible."""
    LATE = auto()
    LOST = auto()


@dataclass(frozen=True)
class Fault:
    """What came in place of a reply. `reason` goes on from "Client X failed: "."""

    cause: Cause
    reason: str
    traceback: str = ""

    @property
    def may_pass(self) -> bool:
        return self.cause in (Cause.LATE, Cause.LOST)

    def log(self) -> None:
        if self.traceback:  # marked, so that it cannot pass for the server's own lines
            marked = indent(self.traceback[-10_000:], "| ")
            logging.getLogger(__name__).error("A client failed:\n%s", marked)


class WorkerDiedError(MachineError):
    """Flower never replaces a dead Ray worker, so the engine has to start again."""
