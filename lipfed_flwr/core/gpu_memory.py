"""How a GPU's memory is divided: one half for training, and the other for clients' data."""

from dataclasses import dataclass

_SHARE_FOR_TRAINING = 0.5
_CUDA_CONTEXT_BYTES = 700 * 2**20


@dataclass(frozen=True)
class Gpu:
    free: int
    total: int

    def workers_that_fit(self, bytes_per_client: int) -> int:
        usable = min(self.free, _SHARE_FOR_TRAINING * self.total)
        return int(usable // (_CUDA_CONTEXT_BYTES + bytes_per_client))

    def has_room_for_data(self, size: int) -> bool:
        return size <= self.free - _SHARE_FOR_TRAINING * self.total
