"""`augment`: random changes to each training image.

Only a few numbers per image are drawn on the host, so every device gets the same changes.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.data.examples import Batch, sent_to

MAX_SHIFT, MAX_COLOUR_CHANGE, MAX_CHANNEL_CHANGE = 1 / 8, 0.2, 0.1


def augmented(batch: Batch, augment: str | None, random: np.random.Generator) -> Batch:
    for name in split_list(augment):
        change = {"flip": flip, "shift": shift, "colour": colour}[name]
        batch = batch._replace(features=change(batch.features, random))
    return batch


def flip(images: Tensor, random: np.random.Generator) -> Tensor:
    """Swap left and right in each image, with a chance of one half."""
    is_flipped = _beside(images, random.random((len(images), 1, 1, 1)) < 0.5)
    return torch.where(is_flipped, images.flip(3), images)


def shift(images: Tensor, random: np.random.Generator) -> Tensor:
    """Move each image by up to an eighth of each side. Its edge pixels fill the gap."""
    for axis in (2, 3):
        side = images.shape[axis]
        most = max(1, int(side * MAX_SHIFT))
        moves = random.integers(-most, most + 1, (len(images), 1))
        places = np.expand_dims((np.arange(side) - moves).clip(0, side - 1), (1, 5 - axis))
        images = images.gather(axis, _beside(images, places).expand(images.shape))
    return images


def colour(images: Tensor, random: np.random.Generator) -> Tensor:
    """Scale saturation, contrast and brightness by up to 20%, and each of R, G and B by up to 10%.

    x <- centre + factor (x - centre), where the centre is the pixel's grey, the image's mean, or 0.
    Nothing is clipped, since pixels with noise can lie outside [0, 1] too.
    """

    def factors(most: float, channels: int = 1) -> Tensor:
        draws = random.uniform(1 - most, 1 + most, (len(images), channels, 1, 1))
        return _beside(images, draws.astype(np.float32))

    for axes in ((1,), (1, 2, 3)):
        centre = images.mean(axes, keepdim=True)
        images = centre + factors(MAX_COLOUR_CHANGE) * (images - centre)
    return images * factors(MAX_COLOUR_CHANGE) * factors(MAX_CHANNEL_CHANGE, images.shape[1])


def _beside(images: Tensor, array: Any) -> Tensor:
    return sent_to(images.device, torch.from_numpy(array))
