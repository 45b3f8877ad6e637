"""The built-in models. Each is a function of (input_shape, num_classes) that returns logits."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.training.kernels.fused import FusedSequential

Shape = tuple[int, ...]


def lenet(input_shape: Shape, num_classes: int) -> nn.Module:
    """LeNet-5 (6, 16, 120, 84) with ReLU and max pooling."""
    return two_convolutions(image_shape(input_shape, "lenet"), 6, 16, [120, 84, num_classes])


def vgg(input_shape: Shape, num_classes: int) -> nn.Module:
    """A small VGG: 3x3 convolutions of 16, 32 and 64 channels, then 128 units.

    It has GroupNorm, since BatchNorm's averaged statistics fit no client when their noise differs.
    """
    channels, height, width = image_shape(input_shape, "vgg")
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 64)):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.GroupNorm(4, outputs),
            nn.ReLU(),
        ]
    features = 64 * math.ceil(height / 8) * math.ceil(width / 8)
    return channels_last(*layers, *dense_layers(features, 128, num_classes))


def resnet18(input_shape: Shape, num_classes: int) -> nn.Module:
    """torchvision's ResNet-18, untrained, for any number of channels."""
    from torchvision import models  # slow to import, and no other model needs it

    channels, _, _ = image_shape(input_shape, "resnet18")
    model: nn.Module = models.resnet18(num_classes=num_classes)
    first = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    nn.init.kaiming_normal_(first.weight, mode="fan_out", nonlinearity="relu")
    model.conv1 = first
    return model


def logistic(input_shape: Shape, num_classes: int) -> nn.Module:
    """Multinomial logistic regression. It is convex, so it starts at zero."""
    linear = nn.Linear(math.prod(input_shape), num_classes)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return nn.Sequential(nn.Flatten(), linear)


def mlp(input_shape: Shape, num_classes: int) -> nn.Module:
    """Two hidden layers of 128 and 64 units."""
    return nn.Sequential(*dense_layers(math.prod(input_shape), 128, 64, num_classes))


def dense_layers(*widths: int) -> list[nn.Module]:
    """Flatten, then linear layers from each width to the next, with ReLU between them."""
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return layers[:-1]


def two_convolutions(shape: Shape, first: int, second: int, widths: list[int]) -> nn.Module:
    """5x5 convolutions of `first` and `second` channels, then dense layers of these widths."""
    channels, *sides = shape
    padding = max(0, math.ceil((16 - min(sides)) / 2))  # only for images far smaller than MNIST's
    features = second * math.prod(((side + 2 * padding - 4) // 2 - 4) // 2 for side in sides)
    # Pooling before ReLU gives the same values from a quarter of the work.
    return channels_last(
        nn.Conv2d(channels, first, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(first, second, 5), nn.MaxPool2d(2), nn.ReLU(),
        *dense_layers(features, *widths),
    )  # fmt: skip


def image_shape(input_shape: Shape, model: str) -> Shape:
    if len(input_shape) != 3:
        raise InputError(
            f"The model '{model}' needs images. For a table or text take logistic or mlp."
        )
    return input_shape


def channels_last(*layers: nn.Module) -> nn.Module:
    model: nn.Module = FusedSequential(*layers).to(memory_format=torch.channels_last)
    return model


# Those of `profile = authors`, built from a description of the paper's authors' code. Scaling and
# cropping are their first layers, so that `predict` and `export` need no other step.


def authors_mnist(input_shape: Shape, num_classes: int) -> nn.Module:
    """5x5 convolutions of 20 and 50 channels, each with ReLU and pooling, then 500 units."""
    return two_convolutions(image_shape(input_shape, "authors-mnist"), 20, 50, [500, num_classes])


def authors_fashion_mnist(input_shape: Shape, num_classes: int) -> nn.Module:
    """Their "VGGNet": 3x3 convolutions of 10 and 20 channels with no activation, then 128 units."""
    channels, height, width = image_shape(input_shape, "authors-fashion-mnist")
    return channels_last(
        Standardise(0.406, 0.225),
        nn.Conv2d(channels, 10, 3, padding=1), nn.MaxPool2d(2), nn.Dropout2d(0.25),
        nn.Conv2d(10, 20, 3, padding=1), nn.MaxPool2d(2), nn.Dropout2d(0.25),
        nn.Flatten(),
        nn.Linear(20 * (height // 4) * (width // 4), 128), nn.ReLU(), nn.Dropout(0.5),
        nn.Linear(128, num_classes),
    )  # fmt: skip


def authors_fer2013(input_shape: Shape, num_classes: int) -> nn.Module:
    channels, _, _ = image_shape(input_shape, "authors-fer2013")
    return nn.Sequential(CropAndFlip(4), _resnet18_for_small_images(channels, num_classes))


def authors_utkface(input_shape: Shape, num_classes: int) -> nn.Module:
    channels, _, _ = image_shape(input_shape, "authors-utkface")
    return nn.Sequential(Standardise(0.49, 0.23), _resnet18_for_small_images(channels, num_classes))


def authors_acs(input_shape: Shape, num_classes: int) -> nn.Module:
    """Their "logistic regression": three hidden layers of 32 units."""
    return nn.Sequential(*dense_layers(math.prod(input_shape), 32, 32, 32, num_classes))


def _resnet18_for_small_images(channels: int, num_classes: int) -> nn.Module:
    from torchvision.models import resnet18  # slow to import

    model: nn.Module = resnet18(num_classes=num_classes)
    model.conv1, model.maxpool = nn.Conv2d(channels, 64, 3, padding=1, bias=False), nn.Identity()
    return model


class Standardise(nn.Module):
    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.mean, self.std = mean, std

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class CropAndFlip(nn.Module):
    """Cut `margin` pixels off each side's length: in training anywhere, with flips, else evenly.

    The authors do this before the noise. Pixels' noise is independent, so the order has no effect.
    """

    def __init__(self, margin: int) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, images: Tensor) -> Tensor:
        count, device = images.shape[0], images.device
        for axis in (2, 3):
            margin = min(self.margin, images.shape[axis] - 1)
            side = images.shape[axis] - margin
            if self.training:
                starts = torch.randint(margin + 1, (count, 1, 1, 1), device=device)
                places = starts + torch.arange(side, device=device).view(-1, *[1] * (3 - axis))
                images = images.take_along_dim(places, axis)
            else:
                images = images.narrow(axis, margin // 2, side)
        if not self.training:
            return images
        return torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, images.flip(3), images)
