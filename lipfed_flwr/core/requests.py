"""Everything that the server can ask of a site. `client/handlers.py` says who answers each.

A request travels as Flower's config: its field `last_turn` is the entry `run.last-turn`, and the
other entries are the method's payload.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, TypeAdapter

from lipfed_flwr.core.messages import OWN, Kind, methods_part
from lipfed_flwr.core.payload import pack, unpack
from lipfed_flwr.core.types import Scalar


class Request(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        arbitrary_types_allowed=True,
        defer_build=True,
        alias_generator=lambda name: OWN + name.replace("_", "-"),
        validate_by_name=True,
    )

    kind: ClassVar[Kind] = Kind.GET_PROPERTIES
    description: str = ""
    """The JSON of a `RunDescription`, or of an audit's settings."""
    payload: SkipValidation[dict[str, Scalar]] = Field(default_factory=dict, exclude=True)
    tensors: SkipValidation[Sequence[bytes]] = Field(default=(), exclude=True)
    """The model's arrays, each in NumPy's .npy format."""

    @property
    def config(self) -> dict[str, Scalar]:
        return self.payload | pack(self.model_dump(by_alias=True, exclude_none=True))


class Greet(Request):
    """Asks a node who it is. Nodes of every release answer this alike."""

    kind = Kind.HELLO


class AuditNames(Request):
    """Asks for the labels and groups in a site's table of scores."""

    ask: Literal["audit-names"] = "audit-names"


class AuditCounts(Request):
    ask: Literal["audit-counts"] = "audit-counts"
    layout: str
    """The JSON of the `Layout` that all sites' names make together."""


class SurveyData(Request):
    """Asks what a site's data holds, so that the server can settle the task."""

    ask: Literal["survey"] = "survey"


class Prepare(Request):
    """Has a client open its examples, and tell how it will train."""

    ask: Literal["properties"] = "properties"
    client: int
    first_model: bytes | None = None
    """For a deployed node, if part of the model is frozen: the file with that part's values."""


class ModelRequest(Request):
    """Brings the global model, and names the stored state that the client starts from."""

    kind = Kind.EVALUATE
    client: int
    model_round: int = 0
    """The round that made the model. Fresh noise on test examples follows from it."""
    last_turn: int = 0
    """The client's last turn that the server accepted."""
    steps_done: int = 0
    """How many closing steps the client has taken since."""
    threshold: float | None = None
    class_weights: np.ndarray | None = None


class Train(ModelRequest):
    kind = Kind.FIT
    ask: Literal["train"] = "train"
    round: int
    score: bool = False
    """Whether to score the received model first, which saves an exchange."""
    best_turn: int = 0
    """With `patience`: a turn whose state must be kept."""
    secure: str | None = None
    """Under secure aggregation, the JSON of the sum's `Terms`."""


class Measure(ModelRequest):
    """Asks for a turn's statistics before it, where the weights of a secure sum follow from them."""

    ask: Literal["measure"] = "measure"
    round: int


class Score(ModelRequest):
    ask: Literal["score"] = "score"
    in_full: bool = False
    """Marks a run's last scoring: a client sends all that the report needs, and stores its model."""


class Validate(ModelRequest):
    ask: Literal["validate"] = "validate"


class ClosingStep(ModelRequest):
    ask: Literal["closing-step"] = "closing-step"
    round: int
    part: int | None = None
    """Which of the method's parts takes the step. None is the run itself, for its threshold."""
    step: str


class Several(Request):
    """Brings a simulation's worker the requests of several clients, as `core/several.py` joins them."""

    kind = Kind.FIT
    several: bytes
    are_stacked: bool


RunRequest = SurveyData | Prepare | Train | Measure | Score | Validate | ClosingStep
AuditRequest = AuditNames | AuditCounts
_ANY: TypeAdapter[RunRequest | AuditRequest] = TypeAdapter(
    Annotated[RunRequest | AuditRequest, Field(discriminator="ask")],
    config=ConfigDict(defer_build=True),
)


def read_request(config: Mapping[str, Scalar]) -> RunRequest | AuditRequest:
    own = unpack({key: value for key, value in config.items() if key.startswith(OWN)})
    return _ANY.validate_python(own | {"payload": methods_part(config)})
