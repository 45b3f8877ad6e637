"""Arrays inside Flower's configs and metrics, which hold only scalars and bytes."""

import io
from collections.abc import Mapping

import numpy as np
from flwr.common import Scalar

from lipfed_flwr.training.hooks import Payload

_ARRAY = ".npy"


def pack(payload: Payload) -> dict[str, Scalar]:
    packed: dict[str, Scalar] = {}
    for name, value in payload.items():
        if isinstance(value, np.ndarray):
            buffer = io.BytesIO()
            np.save(buffer, value, allow_pickle=False)
            packed[name + _ARRAY] = buffer.getvalue()
        else:
            packed[name] = value.item() if isinstance(value, np.generic) else value
    return packed


def unpack(packed: Mapping[str, Scalar]) -> Payload:
    payload: Payload = {}
    for name, value in packed.items():
        if name.endswith(_ARRAY) and isinstance(value, bytes):
            payload[name.removesuffix(_ARRAY)] = np.load(io.BytesIO(value), allow_pickle=False)
        else:
            payload[name] = value
    return payload
