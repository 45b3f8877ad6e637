"""What makes a simulated site's images differ from another's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config.fields import level_of
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.randomness import derive_seed, stream
from lipfed_flwr.data.examples import Features, Split

Pixels = NDArray[np.uint8]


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
            images = _blurred(images, self.blur_std)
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


def _blurred(images: Features, std: float) -> Features:
    from scipy.ndimage import gaussian_filter  # slow to import

    return np.asarray(gaussian_filter(images, std, mode="reflect", axes=(-2, -1)))


def _coarsened(images: Features, share: float) -> Features:
    """Average down to a share of each side, and scale up again, so that the shape stays."""
    import torch
    from torch.nn.functional import interpolate

    sides = images.shape[-2:]
    planes = torch.from_numpy(images).reshape(-1, 1, *sides)
    small = interpolate(planes, [max(1, round(share * side)) for side in sides], mode="area")
    return interpolate(small, sides, mode="bilinear").reshape(images.shape).numpy()
