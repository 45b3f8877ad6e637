"""The built-in models. Each is a function of (input_shape, num_classes) that returns logits."""

import math
import pickle
from collections.abc import Callable
from copy import deepcopy

import torch
from torch import nn

from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import import_object, import_string
from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.core.task import Task
from lipfed_flwr.training.kernels.fused import FusedSequential
from lipfed_flwr.training.own_models import make_usable
from lipfed_flwr.training.pretrained.network import TimmNetwork

Shape = tuple[int, ...]


def build_model(settings: TrainingSettings, task: Task) -> nn.Module:
    """Return the untrained model. It depends on the seed, and on no other random state."""
    if settings.model.startswith(catalog.TIMM):
        with torch.random.fork_rng(devices=[]):
            return TimmNetwork(settings.model, task.input_shape, len(task.labels))
    factory = import_object(import_string(settings.model, catalog.MODELS, "model"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(settings.seed, "model"))
        model: nn.Module = factory(task.input_shape, len(task.labels))
        if settings.model not in catalog.MODELS and isinstance(model, nn.Module):
            make_usable(model, task.input_shape, len(task.labels))
    return model


def model_maker(
    settings: TrainingSettings, task: Task, device: torch.device
) -> Callable[[], nn.Module]:
    """Return a function that gives a new untrained model on the device, if it can by copying one."""
    model = build_model(settings, task)
    try:
        # A copy would share a closure, and what that refers to, with the original. Pickle refuses one.
        pickle.dumps(deepcopy(model))
    except Exception:
        return lambda: build_model(settings, task).to(device)
    model = model.to(device)
    return lambda: deepcopy(model)


def lenet(input_shape: Shape, num_classes: int) -> nn.Module:
    """LeNet-5 (6, 16, 120, 84) with ReLU and max pooling."""
    channels, height, width = image_shape(input_shape, "lenet")
    padding = max(0, math.ceil((16 - min(height, width)) / 2))
    sides = [((side + 2 * padding - 4) // 2 - 4) // 2 for side in (height, width)]
    # Pooling before ReLU gives the same values from a quarter of the work.
    return channels_last(
        nn.Conv2d(channels, 6, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * math.prod(sides), 120), nn.ReLU(),
        nn.Linear(120, 84), nn.ReLU(),
        nn.Linear(84, num_classes),
    )  # fmt: skip


def vgg(input_shape: Shape, num_classes: int) -> nn.Module:
    """A small VGG: 3x3 convolutions of 16, 32 and 64 channels, then 128 units.

    It has GroupNorm, since BatchNorm's averaged statistics fit no client when their noise differs.
    """
    channels, height, width = image_shape(input_shape, "vgg")
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 64)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [
            convolution,
            nn.MaxPool2d(2, ceil_mode=True),
            nn.GroupNorm(4, outputs),
            nn.ReLU(),
        ]
    features = 64 * math.ceil(height / 8) * math.ceil(width / 8)
    return channels_last(
        *layers, nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, num_classes)
    )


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
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 128), nn.ReLU(),
        nn.Linear(128, 64), nn.ReLU(),
        nn.Linear(64, num_classes),
    )  # fmt: skip


def image_shape(input_shape: Shape, model: str) -> Shape:
    if len(input_shape) != 3:
        raise InputError(f"The model '{model}' needs images. For a table take logistic or mlp.")
    return input_shape


def channels_last(*layers: nn.Module) -> nn.Module:
    model: nn.Module = FusedSequential(*layers).to(memory_format=torch.channels_last)
    return model
