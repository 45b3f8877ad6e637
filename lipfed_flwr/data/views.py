"""Examples that are made of other examples, without a copy: some of a site's, or all sites'."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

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
