"""Arrays inside Flower's configs and metrics, which hold only scalars and bytes."""

import io
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lipfed_flwr.core.types import Payload, Scalar

NUMBERS_ONLY = "lipfed.numbers-only"
"""In a config: the reply goes into a MetricRecord, which holds only numbers and lists of them."""
_ARRAY, _SHAPE, _TEXT = ".npy", ".shape", ".utf8"
_ASK = "ask."
CROSS_ENTROPY, BOUNDED, CORRECT, VARIANCES = "cross-entropy", "bounded", "correct", "variances"
"""The statistics that a config can ask for."""


def asking_for(*statistics: str) -> dict[str, Scalar]:
    """Return the entries of a config that ask a client for statistics of its training data."""
    return {_ASK + name: True for name in statistics}


def asked_in(config: Mapping[str, object]) -> set[str]:
    return {key.removeprefix(_ASK) for key in config if key.startswith(_ASK)}


def pack(payload: Payload) -> dict[str, Scalar]:
    packed: dict[str, Scalar] = {}
    for name, value in payload.items():
        if isinstance(value, np.ndarray):
            packed[name + _ARRAY] = to_bytes(value)
        else:
            packed[name] = value.item() if isinstance(value, np.generic) else value
    return packed


def unpack(packed: Mapping[str, Scalar]) -> Payload:
    payload: Payload = {}
    for name, value in packed.items():
        if name.endswith(_ARRAY) and isinstance(value, bytes):
            payload[name.removesuffix(_ARRAY)] = view_of(value).copy()
        else:
            payload[name] = value
    return payload


def pack_reply(payload: Payload, config: Mapping[str, object]) -> dict[str, Any]:
    """Pack metrics for the API of Flower that `config` came by."""
    if NUMBERS_ONLY not in config:
        return pack(payload)
    packed = {}
    for name, value in payload.items():
        if isinstance(value, str):
            packed[name + _TEXT] = list(value.encode())
        elif isinstance(value, np.ndarray):
            packed |= {name: value.ravel().tolist(), name + _SHAPE: list(value.shape)}
        else:
            packed[name] = value
    return packed


def from_numbers(packed: Mapping[str, Any]) -> Payload:
    """Unpack the entries of a MetricRecord."""
    payload: Payload = {}
    for name, value in packed.items():
        if name.endswith(_TEXT):
            payload[name.removesuffix(_TEXT)] = bytes(value).decode()
        elif name + _SHAPE in packed:
            payload[name] = np.reshape(value, packed[name + _SHAPE])
        elif not name.endswith(_SHAPE):
            payload[name] = value
    return payload


# With many small clients, formatting and parsing each header would take a tenth of a round.
def to_bytes(array: NDArray[Any]) -> bytes:
    """Return what `np.save` writes."""
    if array.flags.c_contiguous and array.dtype.kind in "biuf":
        return _header_for(array.shape, array.dtype.str) + array.data
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return buffer.getvalue()


@lru_cache(maxsize=1024)
def _header_for(shape: tuple[int, ...], dtype: str) -> bytes:
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


def view_of(stored: bytes) -> NDArray[Any]:
    """Return what `np.load` would, as a read-only view."""
    start = 10 + int.from_bytes(stored[8:10], "little")
    shape, is_fortran, dtype = _npy_header(stored[:start])
    return np.frombuffer(stored, dtype, offset=start).reshape(
        shape, order="F" if is_fortran else "C"
    )


@lru_cache(maxsize=1024)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)


def check_counts(
    payload: Payload, name: str, length: int, at_most: ArrayLike = 2**53
) -> NDArray[Any]:
    """Return a reply's whole numbers, or raise `ValueError` if no client could have counted them."""
    counts = check_sums(payload, name, length, at_most)
    if counts.dtype.kind != "i":
        raise ValueError(f"'{name}' does not hold whole numbers")
    return counts


def check_sums(
    payload: Payload, name: str, length: int, at_most: ArrayLike = np.inf
) -> NDArray[Any]:
    sums = np.asarray(payload[name])
    if sums.shape != (length,) or sums.dtype.kind not in "if":
        raise ValueError(f"'{name}' is not {length} numbers")
    if not ((sums >= 0) & (sums <= at_most)).all():
        raise ValueError(f"'{name}' is negative, or more than its examples allow")
    return sums
