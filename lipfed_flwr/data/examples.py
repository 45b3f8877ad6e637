"""The one form in which training sees any data: NumPy arrays, and tensors only on request."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.survey import Survey

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Split = Literal["train", "evaluate"]
Features = NDArray[np.float32]
"""A text's n-grams are a sparse array of SciPy's instead, and make a sparse tensor."""


class Batch(NamedTuple):
    """A minibatch. Unless `group-by` is set, `groups` equals `labels`."""

    features: Tensor
    labels: Tensor
    groups: Tensor

    def to(self, device: torch.device) -> Batch:
        return Batch(*(sent_to(device, tensor) for tensor in self))


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """Move a tensor. A copy from pinned memory lets the host go on while the GPU works."""
    if device.type == "cuda" and tensor.device.type == "cpu" and not tensor.is_sparse:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def aligned_tensor(features: Features) -> Tensor:
    """Copy features to PyTorch's memory. NumPy's alignment varies, and can decide a last bit."""
    import torch

    if not isinstance(features, np.ndarray):
        return _sparse_tensor(features)
    return torch.as_tensor(features, device="cpu").clone(memory_format=torch.contiguous_format)


def _sparse_tensor(features: Any) -> Tensor:
    import torch

    rows = np.arange(features.shape[0]).repeat(np.diff(features.indptr))
    places, values = map(torch.from_numpy, (np.stack([rows, features.indices]), features.data))
    return torch.sparse_coo_tensor(
        places, values, features.shape, is_coalesced=True, check_invariants=False
    )


@dataclass
class Examples(ABC):
    """One client's training or evaluation examples. Features are made a batch at a time."""

    labels: Indices
    groups: Indices
    people: Indices | None = field(default=None, kw_only=True)
    """With `id-column`, the same number for all the examples of one person."""
    _variances: dict[int, Floats] = field(default_factory=dict, repr=False, kw_only=True)

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def features(self, rows: Indices, epoch: int | None) -> Features:
        """Return the rows' features. `epoch` names a draw of fresh noise, and None the fixed one."""

    @property
    def nbytes(self) -> int:
        """The memory that these examples keep to themselves. A view of others keeps none."""
        return 0

    @property
    def are_fixed(self) -> bool:
        """Whether an example's features are the same in every epoch."""
        return True

    def tensor(self, rows: Indices, epoch: int | None) -> Tensor:
        """Return the features as a tensor, on the device where they are kept."""
        return aligned_tensor(self.features(rows, epoch))

    def batch(self, rows: Indices, epoch: int | None = None) -> Batch:
        import torch

        labels, groups = torch.from_numpy(self.labels[rows]), torch.from_numpy(self.groups[rows])
        return Batch(self.tensor(rows, epoch), labels, groups)

    def batches(self, parts: Iterable[Indices], epoch: int | None) -> Iterator[Batch]:
        return (self.batch(rows, epoch) for rows in parts)

    def in_order(
        self, batch_size: int, rows: Indices | None = None, epoch: int | None = None
    ) -> Iterator[Batch]:
        """Return all examples, or the given ones, for measuring."""
        rows = np.arange(len(self)) if rows is None else rows
        starts = range(0, len(rows), batch_size)
        return self.batches((rows[start : start + batch_size] for start in starts), epoch)

    def group_sizes(self, num_groups: int) -> Indices:
        return np.bincount(self.groups, minlength=num_groups)

    def group_variances(self, num_groups: int) -> Floats:
        """Return AV for each group. It never changes, so it is worked out once."""
        if num_groups not in self._variances:
            self._variances[num_groups] = self._measured_variances(num_groups)
        return self._variances[num_groups]

    def _measured_variances(self, num_groups: int) -> Floats:
        batches = ((batch.features.to_dense(), batch.groups) for batch in self.in_order(256))
        return feature_variances(batches, num_groups)


def joined_batch(parts: Sequence[tuple[Examples, Indices]], epoch: int | None = None) -> Batch:
    """Return one batch of these rows of each client."""
    import torch

    features = [examples.tensor(rows, epoch) for examples, rows in parts]
    labels = np.concatenate([examples.labels[rows] for examples, rows in parts])
    groups = np.concatenate([examples.groups[rows] for examples, rows in parts])
    device = features[0].device  # a GPU may have had room for only some clients' examples
    joined = torch.cat([each if each.device == device else each.to(device) for each in features])
    return Batch(joined, torch.from_numpy(labels), torch.from_numpy(groups))


class FederatedData(ABC):
    """A data set, split into clients. Opening one checks it, and raises `InputError`."""

    @property
    def num_rows(self) -> int | None:
        """The rows of all sites together, if the data is a table."""
        return None

    @abstractmethod
    def task(self) -> Task:
        """Agree on names, shapes and preprocessing. The server does this once."""

    def resumed_task(self, stored: Task) -> Task:
        """Return the task of a run that goes on. It equals `stored` unless the data has changed."""
        return self.task()

    @abstractmethod
    def surveys(self) -> list[Survey]:
        """Describe each site that is open here. A deployed node has one."""

    def check(self, task: Task) -> None:  # noqa: B027
        """Find now what does not fit the task, and warn about what is left out."""

    def unlike_training(self, task: Task) -> Iterable[Problem]:
        """Compare a new site with the data from which the task was made."""
        return ()

    @abstractmethod
    def examples(self, task: Task, client: int, split: Split) -> Examples:
        """Return one client's examples. `evaluate` is the test or the validation part."""


def feature_variances(batches: Iterable[tuple[Tensor, Tensor]], num_groups: int) -> Floats:
    """Return AV[g], the mean over features of each feature's variance within group g.

    `batches` yields (features, groups). An empty group gets 0.
    """
    import torch

    count = torch.zeros(num_groups, dtype=torch.float64)
    square_sum = torch.zeros(num_groups, dtype=torch.float64)
    total = torch.zeros(num_groups, 1, dtype=torch.float64)
    for features, groups in batches:
        rows, groups = features.detach().cpu().reshape(len(features), -1).double(), groups.cpu()
        count += torch.bincount(groups, minlength=num_groups)
        square_sum.index_add_(0, groups, rows.square().mean(dim=1))
        total = total.expand(-1, rows.shape[1]).index_add(0, groups, rows)
    count = count.clamp(min=1)
    variances = square_sum / count - (total / count[:, None]).square().mean(dim=1)
    return variances.clamp(min=0).numpy()
