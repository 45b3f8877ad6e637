"""Clients' examples, made once a run: shared between processes, and kept on the GPU if they fit."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lipfed_flwr.core.files import replacing
from lipfed_flwr.core.gpu_memory import Gpu
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Batch, Examples, Features, FederatedData, Split, sent_to

_MAX_DENSE_BYTES = 256 * 2**20
_MAX_KEPT_BYTES = 2 * 2**30
_MAX_FEATURES_PER_COLUMN = 20
_GATHERED_BYTES = 2**18


@dataclass
class DenseExamples(Examples):
    """Examples that are one tensor each, on any device. A batch is gathered where they lie."""

    whole: Batch

    @classmethod
    def of(cls, whole: Batch, people: Indices | None = None) -> Self:
        return cls(whole.labels.numpy(), whole.groups.numpy(), whole, people=people)

    def on(self, device: torch.device) -> Self:
        """Return a copy on the device. The two share what has been measured on either."""
        return replace(self, whole=Batch(*(tensor.to(device) for tensor in self.whole)))

    @property
    def nbytes(self) -> int:
        return self.whole.features.nbytes

    def features(self, rows: Indices, epoch: int | None) -> Features:
        return self.tensor(rows, epoch).cpu().numpy()

    def tensor(self, rows: Indices, epoch: int | None) -> Tensor:
        features = self.whole.features
        return features.index_select(0, sent_to(features.device, torch.from_numpy(rows)))

    def batch(self, rows: Indices, epoch: int | None = None) -> Batch:
        indices = sent_to(self.whole.features.device, torch.from_numpy(rows))
        return Batch(*(tensor.index_select(0, indices) for tensor in self.whole))

    def batches(self, parts: Iterable[Indices], epoch: int | None) -> Iterator[Batch]:
        """Gather small batches many at a time: for a table, the call costs more than the copy."""
        parts, row_bytes = iter(parts), self.whole.features[:1].nbytes
        for first in parts:
            several = [first, *islice(parts, _GATHERED_BYTES // (1 + row_bytes * len(first)))]
            gathered, sizes = self.batch(np.concatenate(several)), [*map(len, several)]
            yield from map(Batch, *(tensor.split(sizes) for tensor in gathered))


class PreparedData:
    """One run's data in a process that may serve any of its clients, as a Ray worker does.

    Whichever process first needs a client's examples writes them to the `shared` folder. All then
    map that file, so the machine holds one copy however many workers there are. They cannot share a
    GPU's memory in that way, so each keeps there only the client that it is serving.
    """

    def __init__(
        self,
        open_source: Callable[[], FederatedData],
        task: Task,
        device: torch.device,
        shared: Path | None,
    ) -> None:
        self._open_source, self._task, self._device = open_source, task, device
        self._shared = shared if shared and shared.is_dir() else None
        self._is_worker = shared is not None
        self._on_gpu: dict[tuple[int, Split], Examples] = {}
        self._kept: dict[tuple[int, Split], Examples] = {}
        self._kept_bytes = 0

    @cached_property
    def source(self) -> FederatedData:
        return self._open_source()

    def examples(self, client: int, split: Split) -> Examples:
        key = client, split
        if self._is_worker:
            self._on_gpu = {other: own for other, own in self._on_gpu.items() if other[0] == client}
        if key in self._on_gpu:
            return self._on_gpu[key]
        examples = self._kept[key] if key in self._kept else self._make(client, split)
        if isinstance(examples, DenseExamples) and self._fits_on_gpu(examples.nbytes):
            self._on_gpu[key] = examples.on(self._device)
        is_kept = key in self._kept or (key in self._on_gpu and not self._is_worker)
        # Clients come round in a cycle, where evicting the oldest would miss every time.
        if not is_kept and self._kept_bytes + examples.nbytes <= _MAX_KEPT_BYTES:
            self._kept[key] = examples
            self._kept_bytes += examples.nbytes
        return self._on_gpu.get(key, examples)

    def _make(self, client: int, split: Split) -> Examples:
        file = self._shared and self._shared / f"{client}-{split}.safetensors"
        if file and file.exists():
            return _mapped(file)
        examples, table = self.source.examples(self._task, client, split), self._task.table
        if self._task.text or not examples.are_fixed:  # a text's are cached, in a smaller form
            return examples
        size = 4 * len(examples) * int(np.prod(self._task.input_shape))
        has_room = size <= min(_MAX_DENSE_BYTES, _MAX_KEPT_BYTES - self._kept_bytes)
        if table and table.width > _MAX_FEATURES_PER_COLUMN * len(table.columns):
            has_room = False  # so many indicators are made as fast as they are copied
        stays_on_gpu = size <= _MAX_KEPT_BYTES and not self._is_worker and self._fits_on_gpu(size)
        if not (has_room or stays_on_gpu):
            return examples
        rows = np.arange(len(examples))
        arrays = examples.features(rows, None), examples.labels[rows], examples.groups[rows]
        whole = Batch(*map(torch.as_tensor, arrays))  # gathering a batch aligns it
        if file and _saved(whole, examples.people, file):
            return _mapped(file)
        return DenseExamples.of(whole, examples.people)

    def _fits_on_gpu(self, size: int) -> bool:
        if self._device.type != "cuda":
            return False
        return Gpu(*torch.cuda.mem_get_info(self._device)).has_room_for_data(size)


def _saved(whole: Batch, people: Indices | None, file: Path) -> bool:
    tensors = whole._asdict() | ({} if people is None else {"people": torch.from_numpy(people)})
    with suppress(OSError, SafetensorError), replacing(file) as temporary:  # a full disk only slows
        save_file({name: t.contiguous() for name, t in tensors.items()}, temporary)
    return file.exists()


def _mapped(file: Path) -> DenseExamples:
    tensors = load_file(file)
    people = tensors.pop("people", None)
    return DenseExamples.of(Batch(**tensors), None if people is None else people.numpy())
