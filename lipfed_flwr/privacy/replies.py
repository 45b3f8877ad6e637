"""Everything that can leave a site. `client/policy.py` decides how much of it does.

A reply travels as Flower's metrics: one entry of JSON, the arrays of its scores, and the method's
payload. No module that this one imports needs PyTorch.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, NonNegativeInt, SkipValidation

from lipfed_flwr.core.messages import OWN, Response, methods_part
from lipfed_flwr.core.payload import pack, unpack
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.site_model import SiteReport
from lipfed_flwr.core.types import Payload, Scalar
from lipfed_flwr.data.layouts import NamesFound
from lipfed_flwr.data.survey import Survey
from lipfed_flwr.metrics.tally import Tally

_JSON, _SCORES = OWN + "reply", OWN + "scores."


class Reply(BaseModel):
    """A closing step's reply is no more than this."""

    model_config = ConfigDict(defer_build=True)

    payload: SkipValidation[dict[str, Scalar]] = Field(default_factory=dict, exclude=True)

    @property
    def metrics(self) -> dict[str, Scalar]:
        return self.payload | {_JSON: self.model_dump_json()}

    @classmethod
    def read(cls, response: Response) -> Self:
        """Return the reply without its arrays, which `server/replies.py` has to check."""
        reply = cls.model_validate_json(str(response.metrics[_JSON]))
        reply.payload = methods_part(response.metrics)
        return reply


class Named(Reply):
    names: NamesFound
    problems: list[Problem]


class Surveyed(Reply):
    survey: Survey


class Prepared(Reply):
    device: str
    slower_because: str
    problems: list[Problem]
    group_sizes: list[NonNegativeInt]
    rest: NonNegativeInt = Field(default=0, lt=2**40)
    """What `hide-below` has taken off the groups' sizes, as far as the rounded total shows it."""


class Validated(Reply):
    loss: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """None if the site has too few validation rows to share one."""


class Scored(Reply):
    tally: InstanceOf[Tally] | None = Field(default=None, exclude=True)
    predicted: list[NonNegativeInt] = Field(default_factory=list)
    """How often each label was predicted. An audit needs none."""
    site: SiteReport | None = None
    spent: float | None = Field(default=None, ge=0, allow_inf_nan=False)

    @property
    def metrics(self) -> dict[str, Scalar]:
        arrays = self.tally.arrays() if self.tally else {}
        return super().metrics | pack({_SCORES + name: array for name, array in arrays.items()})


class Trained(Scored):
    """Its scores, if they were asked for, are those of the model that the client received."""

    keeps_state: bool
    counters: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(default_factory=list)
    summed: list[str] = Field(default_factory=list)
    """In a secure sum: BatchNorm's counts of steps, and the payload's keys that are in the vector."""
    size: int = Field(default=0, exclude=True)
    model: SkipValidation[Sequence[Any]] = Field(default=(), exclude=True)
    """Arrays at the site. The server keeps them as the bytes that came."""


def scores_in(response: Response) -> Payload:
    found = {k: value for k, value in response.metrics.items() if k.startswith(_SCORES)}
    return {key.removeprefix(_SCORES): array for key, array in unpack(found).items()}
