"""Images with a client's own shift, and image sets that are dealt out to clients."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config.fields import level_of
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.randomness import derive_seed, stream
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.agreement import with_sites_held_out
from lipfed_flwr.data.examples import Batch, Examples, Features, FederatedData, Split
from lipfed_flwr.data.partition import (
    check_can_feed,
    dealt,
    hold_out,
    split_by_mix,
    training_shares,
)
from lipfed_flwr.data.survey import Survey

Pixels = NDArray[np.uint8]
_MAX_BYTES_IN_MEMORY = 256 * 2**20
_BATCHES_AHEAD = 4
_VALIDATION_FRACTION = 1 / 8


@dataclass(frozen=True)
class Shift:
    """One client's camera: blur, then resolution, then contrast, then noise."""

    blur_std: float
    resolution: float
    contrast: float
    noise_std: float
    clip: bool
    fresh: bool
    seed: int
    in_8_bits: bool = False

    @classmethod
    def of(cls, settings: DataSettings, client: int, split: Split) -> "Shift":
        is_authors = settings.profile == "authors"
        return cls(
            blur_std=level_of(settings.blur_std, client),
            resolution=level_of(settings.resolution, client, 1),
            contrast=level_of(settings.contrast, client, 1),
            noise_std=level_of(settings.noise_std, client),
            clip=settings.noise_clip,
            fresh=settings.noise_fresh and (split == "train" or is_authors),
            seed=derive_seed(settings.seed, "noise", client, split),
            in_8_bits=settings.noise_clip and is_authors,
        )

    def apply(self, pixels: Pixels, *purpose: str | int) -> Features:
        """Shift one image or a batch. The noise is the paper's Equation 29: x + N(0, std^2)."""
        images = np.array(pixels, dtype=np.float32)
        if pixels.dtype == np.uint8:  # a dataset function's floats stay as they are
            images /= np.float32(255)
        if self.blur_std:
            from scipy.ndimage import gaussian_filter  # slow to import

            images = gaussian_filter(images, self.blur_std, mode="reflect", axes=(-2, -1))
        if self.resolution != 1:
            images = _coarsened(images, self.resolution)
        if self.contrast != 1:
            means = images.mean(axis=(-3, -2, -1), keepdims=True)
            images = means + np.float32(self.contrast) * (images - means)
        if self.noise_std:
            draws = stream(self.seed, *purpose).standard_normal(pixels.shape, dtype=np.float32)
            draws *= np.float32(self.noise_std)
            images += draws
        if self.clip:
            images.clip(0, 1, out=images)
        if self.in_8_bits:
            np.rint(images * np.float32(255), out=images)
            images /= np.float32(255)
        return images


def _coarsened(images: Features, share: float) -> Features:
    """Average down to a share of each side, and scale up again, so that the shape stays."""
    import torch
    from torch.nn.functional import interpolate

    sides = images.shape[-2:]
    planes = torch.from_numpy(images).reshape(-1, 1, *sides)
    small = interpolate(planes, [max(1, round(share * side)) for side in sides], mode="area")
    return interpolate(small, sides, mode="bilinear").reshape(images.shape).numpy()


@dataclass
class ImageExamples(Examples):
    """Shifted images: kept in memory if they are few, else read and shifted a batch at a time."""

    pixels: Pixels
    """Shared with other clients, and shaped (image, channel, height, width)."""
    rows: Indices
    shift: Shift

    @property
    def nbytes(self) -> int:
        needed: int = 4 * len(self) * self.pixels[0].size
        return needed if needed <= _MAX_BYTES_IN_MEMORY else 0

    @property
    def are_fixed(self) -> bool:
        return not self.shift.fresh

    @cached_property
    def _in_memory(self) -> Features | None:
        fits = self.nbytes or not len(self)
        return self.shift.apply(self.pixels[self.rows]) if fits else None

    def features(self, rows: Indices, epoch: int | None) -> Features:
        pixels, stored = self.pixels, self.rows[rows]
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
        if not settings.test_fraction:
            train, test = train.followed_by(test), test.take(test.rows[:0])
        if settings.evaluate_on == "validation":
            generator = stream(settings.split_by, "validation")
            kept, held = hold_out(train.labels, _VALIDATION_FRACTION, generator, train.identity)
            train, test = train.take(kept), train.take(held)

        generator = stream(settings.split_by, "partition")
        shares = training_shares(train.labels, settings, 2, "images", generator)
        if settings.partition == "equal":  # each client needs every label
            rarest = np.unique(train.labels, return_counts=True)[1].min()
            check_can_feed(len(shares), 1, rarest, "training images of the rarest label")
        self._settings, self._labels, self._test = settings, labels, test
        self._groups = groups or labels
        self._shares = [train.take(rows) for rows in shares]
        self._test_shares = [test] * len(shares)
        generator = stream(settings.split_by, "test partition")
        if settings.is_tested and settings.partition == "dirichlet" and settings.dirichlet_test:
            mixes = [share.labels for share in self._shares]
            self._test_shares = [test.take(r) for r in split_by_mix(test.labels, mixes, generator)]
        elif settings.is_tested and settings.divide_test:
            check_can_feed(len(shares), 1, len(test.labels), "examples to score")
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
        own, shift = train if split == "train" else test, Shift.of(self._settings, place, split)
        return ImageExamples(own.labels, own.groups, own.pixels, own.rows, shift)
