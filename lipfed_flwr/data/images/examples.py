"""Images with a client's own shift, and image sets that are dealt out to clients."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.split import USUAL_CLIENTS
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Batch, Examples, Features, FederatedData, Split
from lipfed_flwr.data.holding_out import with_sites_held_out
from lipfed_flwr.data.images.shifts import Pixels, Shift
from lipfed_flwr.data.partition import dealt, dirichlet_split, equal_split, hold_out, split_by_mix
from lipfed_flwr.data.survey import Survey

_MAX_BYTES_IN_MEMORY = 256 * 2**20
_BATCHES_AHEAD = 4
_VALIDATION_FRACTION = 1 / 8


@dataclass(frozen=True)
class Images:
    """Some `rows` of a shared array of pixels, shaped (image, channel, height, width)."""

    pixels: Pixels
    rows: Indices
    labels: Indices
    groups: Indices
    identity: Indices
    """Equal for images that are copies of each other."""

    @classmethod
    def whole(
        cls, pixels: Pixels, labels: NDArray[np.integer], identity: Indices | None = None
    ) -> "Images":
        rows, indices = np.arange(len(labels)), labels.astype(np.int64)
        return cls(pixels, rows, indices, indices, rows if identity is None else identity)

    def take(self, which: Indices) -> "Images":
        columns = (self.rows, self.labels, self.groups, self.identity)
        return Images(self.pixels, *(column[which] for column in columns))

    def followed_by(self, other: "Images") -> "Images":
        pixels = np.concatenate([self.pixels[self.rows], other.pixels[other.rows]])
        labels, groups = np.append(self.labels, other.labels), np.append(self.groups, other.groups)
        identity = np.append(self.identity, other.identity + self.identity.max() + 1)
        return Images(pixels, np.arange(len(pixels)), labels, groups, identity)


@dataclass
class ImageExamples(Examples):
    """Shifted images: kept in memory if they are few, else read and shifted a batch at a time."""

    images: Images
    shift: Shift

    @classmethod
    def of(cls, images: Images, shift: Shift, people: Indices | None = None) -> "ImageExamples":
        return cls(images.labels, images.groups, images, shift, people=people)

    @property
    def nbytes(self) -> int:
        needed: int = 4 * len(self) * self.images.pixels[0].size
        return needed if needed <= _MAX_BYTES_IN_MEMORY else 0

    @property
    def are_fixed(self) -> bool:
        return not self.shift.fresh

    @cached_property
    def _in_memory(self) -> Features | None:
        fits = self.nbytes or not len(self)
        return self.shift.apply(self.images.pixels[self.images.rows]) if fits else None

    def features(self, rows: Indices, epoch: int | None) -> Features:
        pixels, stored = self.images.pixels, self.images.rows[rows]
        if self.shift.fresh and epoch is not None:
            # Batches of one epoch share no example, so the first one names the batch.
            return self.shift.apply(pixels[stored], "epoch", epoch, int(rows[0]))
        if self._in_memory is not None:
            return self._in_memory[rows]
        shifted = [self.shift.apply(pixels[at], row) for at, row in zip(stored, rows, strict=True)]
        return np.stack(shifted)

    def batches(self, parts: Iterable[Indices], epoch: int | None) -> Iterator[Batch]:
        """Threads draw fresh noise a few batches ahead, so that a GPU need not wait for it."""
        if not self.shift.fresh or epoch is None:
            yield from super().batches(parts, epoch)
            return
        ahead: deque[Future[Batch]] = deque()
        with ThreadPoolExecutor(_BATCHES_AHEAD) as threads:
            for rows in parts:
                ahead.append(threads.submit(self.batch, rows, epoch))
                if len(ahead) > _BATCHES_AHEAD:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)


class DealtImages(FederatedData):
    """A public image set as the paper uses it.

    The training images are dealt out. Every client is scored on the whole test set, with its own
    shift, unless `divide-test` deals that out too. Under a Dirichlet split it follows the label mixes.
    """

    def __init__(
        self,
        settings: DataSettings,
        train: Images,
        test: Images,
        labels: list[str],
        groups: list[str] | None = None,
    ) -> None:
        clients = settings.num_clients or USUAL_CLIENTS
        if not settings.test_fraction:
            train, test = train.followed_by(test), test.take(test.rows[:0])
        if settings.evaluate_on == "validation":
            generator = stream(settings.split_by, "validation")
            kept, held = hold_out(train.labels, _VALIDATION_FRACTION, generator, train.identity)
            train, test = train.take(kept), train.take(held)

        generator = stream(settings.split_by, "partition")
        if settings.partition == "equal":
            shares = equal_split(train.labels, clients, generator)
        else:
            alpha = settings.dirichlet_alpha
            shares = dirichlet_split(train.labels, clients, alpha, generator)
        self._settings, self._labels, self._test = settings, labels, test
        self._groups = groups or labels
        self._shares = [train.take(rows) for rows in shares]
        self._test_shares = [test] * len(shares)
        generator = stream(settings.split_by, "test partition")
        if settings.is_tested and settings.partition == "dirichlet" and settings.dirichlet_test:
            mixes = [share.labels for share in self._shares]
            self._test_shares = [test.take(r) for r in split_by_mix(test.labels, mixes, generator)]
        elif settings.is_tested and settings.divide_test:
            self._test_shares = [test.take(r) for r in dealt(test.labels, len(shares), generator)]

    def task(self) -> Task:
        return with_sites_held_out(self._whole_task(), self._settings)

    def _whole_task(self) -> Task:
        return Task(
            clients=[str(client) for client in range(len(self._shares))],
            labels=self._labels,
            groups=self._groups,
            input_shape=self._test.pixels.shape[1:],
        )

    def surveys(self) -> list[Survey]:
        return [Survey("", task=self._whole_task())]

    def examples(self, task: Task, client: int, split: Split) -> Examples:
        place = task.place_of(client)
        train, test = self._shares[place], self._test_shares[place]
        if client >= len(task.clients):
            train, test = train.take(train.rows[:0]), train.followed_by(test)
        shift = Shift.of(self._settings, place, split)
        return ImageExamples.of(train if split == "train" else test, shift)
