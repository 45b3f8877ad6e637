"""What the server tells all the sites of one secure sum, and what goes into that sum."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from lipfed_flwr.core.types import Floats, Payload, Weights

PARAMETERS, BUFFERS, REPLIES = range(3)


class Terms(BaseModel):
    nonce: str
    """Makes each exchange a new one, since a site masks only one vector for each."""
    members: list[NonNegativeInt]
    weights: list[list[Annotated[float, Field(ge=0, le=1)]]]
    """The members' weights, in a row each for `PARAMETERS`, `BUFFERS` and `REPLIES`."""
    instructions: list[str]
    """A digest of what each member alone is told."""
    same_history: bool
    """Whether all members start from the state of one earlier exchange."""

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        lengths = {len(set(self.members)), len(self.instructions), *map(len, self.weights)}
        if lengths != {len(self.members)} or len(self.weights) != 3:
            raise ValueError("each member comes once, and has its weights and instructions")
        if not all(map(any, self.weights)):
            raise ValueError("the weights are all 0")
        return self

    @property
    def shares(self) -> Floats:
        return np.asarray(self.weights / np.sum(self.weights, axis=1, keepdims=True))


def digest_of(entries: Mapping[str, Any]) -> str:
    """Return the SHA-256 of arrays, bytes and whatever JSON holds, by name."""

    def described(value: Any) -> list[Any]:
        if isinstance(value, bytes):
            return [hashlib.sha256(value).hexdigest()]
        content = np.ascontiguousarray(value).data
        return [value.dtype.str, value.shape, hashlib.sha256(content).hexdigest()]

    text = json.dumps(entries, sort_keys=True, default=described)
    return hashlib.sha256(text.encode()).hexdigest()


def split_off(entries: Mapping[str, Any], names: Collection[str]) -> tuple[Payload, Payload]:
    """Return the entries with these names, and the others."""
    named = {name: value for name, value in entries.items() if name in names}
    return named, {name: value for name, value in entries.items() if name not in names}


def counters_in(model: Weights) -> list[str]:
    """BatchNorm's counts of steps are not masked: the server knows them, and takes their maximum."""
    return [n for n, array in model.items() if n.endswith("num_batches_tracked") and not array.ndim]
