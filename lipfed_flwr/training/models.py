"""The built-in models. Each is a function of (input_shape, num_classes) that returns logits."""

import math
from itertools import pairwise

import torch
from torch import nn

from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import import_object, import_string
from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.core.task import NGRAMS, Task
from lipfed_flwr.training.kernels.fused import FusedSequential
from lipfed_flwr.training.own_models import make_usable
from lipfed_flwr.training.pretrained.choice import pretrained_network
from lipfed_flwr.training.sparse import take_sparse_features

Shape = tuple[int, ...]


def build_model(settings: TrainingSettings, task: Task) -> nn.Module:
    """Return the untrained model. It depends on the seed, and on no other random state."""
    with torch.random.fork_rng(devices=[]):
        if catalog.is_pretrained(settings.model):
            return pretrained_network(settings, task)
        factory = import_object(import_string(settings.model, catalog.MODELS, "model"))
        torch.default_generator.manual_seed(derive_seed(settings.seed, "model"))
        model: nn.Module = factory(task.shape_for_model, len(task.labels))
        if settings.model not in catalog.MODELS and isinstance(model, nn.Module):
            make_usable(model, task)
    if task.text == NGRAMS and isinstance(model, nn.Module):
        take_sparse_features(model, is_ours=settings.model in ("logistic", "mlp"))
    return model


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
