"""A round's learning rate, and where its batches start. The server needs both, and no PyTorch."""

import math

from lipfed_flwr.config.settings import Settings


def scheduled(settings: Settings, round: int) -> Settings:
    """Return the settings with this round's learning rate. In round r of R its factor is

    falling: min(1, 2 (R - r + 1) / R),    cosine: (1 + cos(pi (r - 1) / R)) / 2
    """
    factor = {
        "constant": 1,
        "falling": min(1, 2 * (settings.rounds - round + 1) / settings.rounds),
        "cosine": (1 + math.cos(math.pi * (round - 1) / settings.rounds)) / 2,
    }[settings.schedule]
    rate = settings.learning_rate * factor
    return settings if factor == 1 else settings.changed(learning_rate=rate)


def batch_starts(size: int, batch_size: int) -> range:
    """A last batch of one example joins the one before it: BatchNorm cannot train on one."""
    return range(0, max(1, size - (batch_size > 1)), batch_size)
