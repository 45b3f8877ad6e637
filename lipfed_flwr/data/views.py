"""Examples that are made of other examples: some of a site's, all sites', or noisy ones."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Examples


class Subset(Examples):
    def __init__(self, whole: Examples, rows: Indices) -> None:
        people = None if whole.people is None else whole.people[rows]
        super().__init__(whole.labels[rows], whole.groups[rows], people=people)
        self._whole, self._rows = whole, rows

    @property
    def nbytes(self) -> int:
        return 0

    def features(self, rows: Indices, epoch: int | None) -> Tensor:
        return self._whole.features(self._rows[rows], epoch)


class Noisy(Examples):
    """A table's features with a client's own noise: x + N(0, std^2)."""

    def __init__(self, whole: Examples, std: float, is_fresh: bool, seed: int) -> None:
        super().__init__(whole.labels, whole.groups, people=whole.people)
        self._whole, self._std, self._is_fresh, self._seed = whole, std, is_fresh, seed
        self._width = whole.features(np.arange(1), None).shape[1]

    @property
    def nbytes(self) -> int:
        return self._whole.nbytes + 4 * len(self) * self._width

    @property
    def are_fixed(self) -> bool:
        return not self._is_fresh

    @cached_property
    def _fixed(self) -> NDArray[np.float32]:
        return self._draws(len(self))

    def _draws(self, rows: int, *purpose: int) -> NDArray[np.float32]:
        return stream(self._seed, *purpose).standard_normal((rows, self._width), dtype=np.float32)

    def features(self, rows: Indices, epoch: int | None) -> Tensor:
        if self._is_fresh and epoch is not None:
            # Batches of one epoch share no example, so the first one names the batch.
            draws = self._draws(len(rows), epoch, int(rows[0]))
        else:
            draws = self._fixed[rows]
        return self._whole.features(rows, epoch) + self._std * torch.from_numpy(draws)


class Joined(Examples):
    def __init__(self, parts: Sequence[Examples]) -> None:
        labels, groups = zip(*((part.labels, part.groups) for part in parts), strict=True)
        super().__init__(np.concatenate(labels), np.concatenate(groups))
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])

    @property
    def nbytes(self) -> int:
        return 0

    def features(self, rows: Indices, epoch: int | None) -> Tensor:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        pieces = [
            self._parts[k].features(rows[owners == k] - self._starts[k], epoch)
            for k in np.unique(owners)
        ]
        by_owner = torch.cat([piece.to(pieces[0].device) for piece in pieces])
        return by_owner[np.argsort(np.argsort(owners, kind="stable"))]
