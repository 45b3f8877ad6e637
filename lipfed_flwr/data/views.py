"""Examples that are made of other examples: some of a site's, all sites', or noisy ones."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Examples, Features

if TYPE_CHECKING:
    from torch import Tensor


class Subset(Examples):
    def __init__(self, whole: Examples, rows: Indices) -> None:
        people = None if whole.people is None else whole.people[rows]
        super().__init__(whole.labels[rows], whole.groups[rows], people=people)
        self._whole, self._rows = whole, rows

    def features(self, rows: Indices, epoch: int | None) -> Features:
        return self._whole.features(self._rows[rows], epoch)

    def tensor(self, rows: Indices, epoch: int | None) -> "Tensor":
        return self._whole.tensor(self._rows[rows], epoch)


class Noisy(Examples):
    """A table's features with a client's own noise: x + N(0, std^2)."""

    def __init__(self, whole: Examples, std: float, is_fresh: bool, seed: int) -> None:
        super().__init__(whole.labels, whole.groups, people=whole.people)
        self._whole, self._std, self._is_fresh, self._seed = whole, std, is_fresh, seed
        self._width: int = whole.features(np.arange(0), None).shape[1]

    @property
    def nbytes(self) -> int:
        return self._whole.nbytes + 4 * len(self) * self._width

    @property
    def are_fixed(self) -> bool:
        return not self._is_fresh

    @cached_property
    def _fixed(self) -> Features:
        return self._draws(len(self))

    def _draws(self, rows: int, *purpose: int) -> Features:
        return stream(self._seed, *purpose).standard_normal((rows, self._width), dtype=np.float32)

    def features(self, rows: Indices, epoch: int | None) -> Features:
        if self._is_fresh and epoch is not None:
            # Batches of one epoch share no example, so the first one names the batch.
            draws = self._draws(len(rows), epoch, int(rows[0]))
        else:
            draws = self._fixed[rows]
        return self._whole.features(rows, epoch) + np.float32(self._std) * draws


class Joined(Examples):
    def __init__(self, parts: Sequence[Examples]) -> None:
        labels, groups = zip(*((part.labels, part.groups) for part in parts), strict=True)
        super().__init__(np.concatenate(labels), np.concatenate(groups))
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])

    def features(self, rows: Indices, epoch: int | None) -> Features:
        pieces, order = self._pieces(rows)
        return np.concatenate([part.features(own, epoch) for part, own in pieces])[order]

    def tensor(self, rows: Indices, epoch: int | None) -> "Tensor":
        import torch

        pieces, order = self._pieces(rows)
        tensors = [part.tensor(own, epoch) for part, own in pieces]
        joined = torch.cat([tensor.to(tensors[0].device) for tensor in tensors])
        if joined.is_sparse:
            return joined.index_select(0, torch.from_numpy(order)).coalesce()
        return joined[order]

    def _pieces(self, rows: Indices) -> tuple[list[tuple[Examples, Indices]], Indices]:
        """Return each part with its own rows, and the order that puts those back as given."""
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        pieces = [(self._parts[k], rows[owners == k] - self._starts[k]) for k in np.unique(owners)]
        return pieces, np.argsort(np.argsort(owners, kind="stable"))
