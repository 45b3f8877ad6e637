"""Several clients' requests, or their replies, as the bytes of one message. For simulations alone."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgpack

from lipfed_flwr.core.messages import OWN, Response
from lipfed_flwr.core.types import Scalar

SEVERAL = OWN + "several"


def joined(messages: Iterable[tuple[dict[str, Scalar], Sequence[bytes], int]]) -> bytes:
    """Each has a config or metrics, a model and a size. What they share, as the model, goes once."""
    places: dict[Any, int] = {}
    rows = [
        (
            {key: places.setdefault((type(v), v), len(places)) for key, v in entries.items()},
            [places.setdefault((bytes, tensor), len(places)) for tensor in tensors],
            size,
        )
        for entries, tensors, size in messages
    ]
    return bytes(msgpack.packb(([value for _, value in places], rows)))


def separated(message: bytes) -> list[Response]:
    values, rows = msgpack.unpackb(message)
    return [
        Response({key: values[at] for key, at in entries.items()}, [values[k] for k in model], size)
        for entries, model, size in rows
    ]
