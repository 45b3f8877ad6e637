"""The models of `profile = authors`, built from a description of the paper's authors' code.

Scaling and cropping are their first layers, so that `predict` and `export` need no other step.
"""

import math

import torch
from torch import Tensor, nn

from lipfed_flwr.training import models
from lipfed_flwr.training.models import Shape, channels_last, image_shape


def mnist(input_shape: Shape, num_classes: int) -> nn.Module:
    """5x5 convolutions of 20 and 50 channels, each with ReLU and pooling, then 500 units."""
    return models.two_convolutions(
        image_shape(input_shape, "authors-mnist"), 20, 50, [500, num_classes]
    )


def fashion_mnist(input_shape: Shape, num_classes: int) -> nn.Module:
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


def fer2013(input_shape: Shape, num_classes: int) -> nn.Module:
    channels, _, _ = image_shape(input_shape, "authors-fer2013")
    return nn.Sequential(CropAndFlip(4), _resnet18_for_small_images(channels, num_classes))


def utkface(input_shape: Shape, num_classes: int) -> nn.Module:
    channels, _, _ = image_shape(input_shape, "authors-utkface")
    return nn.Sequential(Standardise(0.49, 0.23), _resnet18_for_small_images(channels, num_classes))


def acs(input_shape: Shape, num_classes: int) -> nn.Module:
    """Their "logistic regression": three hidden layers of 32 units."""
    return nn.Sequential(*models.dense_layers(math.prod(input_shape), 32, 32, 32, num_classes))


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
