"""A model of your own. Run it with `lipfed run --model my_model:residual_mlp`."""

import math

from torch import nn


class ResidualMLP(nn.Module):
    def __init__(self, features, width, classes):
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.block = nn.Sequential(
            nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width)
        )
        self.head = nn.Linear(width, classes)

    def forward(self, features):
        hidden = self.embed(features.flatten(1))
        return self.head(hidden + self.block(hidden))


def residual_mlp(input_shape, num_classes):
    """Return a module that gives one logit per label.

    `input_shape` is (channels, height, width) for images, and (features,) for a table.
    """
    return ResidualMLP(math.prod(input_shape), 32, num_classes)
