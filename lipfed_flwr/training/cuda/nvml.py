"""The machine's cards, as the driver's library NVML lists them.

NVML does not start CUDA, so the caller may still fork. It ignores CUDA_VISIBLE_DEVICES, and it works
under WSL 2, which has no /dev/nvidia*.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import pynvml


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    capability: tuple[int, int]
    driver_cuda: int
    """The newest major version of CUDA that its driver runs."""
    free: int | None
    """Its free bytes when this process first asked. Not every card tells them."""


@cache
def cards() -> tuple[Card, ...]:
    found = []
    with suppress(pynvml.NVMLError):  # there is no driver
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # this card is lost
                found.append(_card(pynvml.nvmlDeviceGetHandleByIndex(index)))
        pynvml.nvmlShutdown()
    return tuple(found)


def _card(handle: object) -> Card:
    free = None
    with suppress(pynvml.NVMLError):
        free = pynvml.nvmlDeviceGetMemoryInfo(handle).free
    return Card(
        pynvml.nvmlDeviceGetName(handle),
        pynvml.nvmlDeviceGetUUID(handle),
        pynvml.nvmlDeviceGetCudaComputeCapability(handle),
        pynvml.nvmlSystemGetCudaDriverVersion() // 1000,
        free,
    )
