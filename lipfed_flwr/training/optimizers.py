"""`optimizer` and `schedule`. An optimiser's state lasts for one turn."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from lipfed_flwr.config.sections import TrainingSettings

AnySettings = TypeVar("AnySettings", bound=TrainingSettings)


def scheduled(settings: AnySettings, round: int) -> AnySettings:
    """Return the settings with this round's learning rate. Under `cosine`, in round r of R:

    rate = learning-rate (1 + cos(pi (r - 1) / R)) / 2
    """
    if settings.schedule == "constant":
        return settings
    factor = (1 + math.cos(math.pi * (round - 1) / settings.rounds)) / 2
    return settings.changed(learning_rate=settings.learning_rate * factor)


def clip_gradients(gradients: list[Tensor], max_norm: float) -> None:
    """Do as `clip_grad_norm_`, whose checks take longer than a small model's whole step."""
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    # Asking a GPU would make the host wait.
    if norm.is_cpu and norm.item() + 1e-6 < 0.99 * max_norm:
        return
    torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))


def new_optimizer(parameters: list[Tensor], settings: TrainingSettings) -> Callable[[float], None]:
    """Return a function that takes one step, at a factor of the learning rate.

    The classes in torch.optim do the same, but first import the compiler, for seconds.
    """
    means = [torch.zeros_like(each) for each in parameters]
    if settings.optimizer == "sgd":
        update: Callable[..., None] = partial(_sgd, velocities=means, momentum=settings.momentum)
    else:
        update = partial(
            adam if settings.optimizer == "adam" else adamw,
            exp_avgs=means,
            exp_avg_sqs=[torch.zeros_like(each) for each in parameters],
            max_exp_avg_sqs=[],
            state_steps=[torch.zeros(()) for _ in parameters],
            beta1=settings.momentum,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            foreach=True,
            maximize=False,
        )

    @torch.no_grad()
    def step(factor: float) -> None:
        gradients, rate = [each.grad for each in parameters], settings.learning_rate * factor
        update(parameters, gradients, lr=rate, weight_decay=settings.weight_decay)

    return step


def _sgd(
    weights: list[Tensor],
    gradients: Sequence[Tensor],
    velocities: list[Tensor],
    momentum: float,
    lr: float,
    weight_decay: float,
) -> None:
    """v <- momentum v + g + weight_decay w, then w <- w - lr v: torch's `sgd` without its checks."""
    if weight_decay:
        gradients = torch._foreach_add([*gradients], weights, alpha=weight_decay)
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, [*gradients])
    torch._foreach_add_(weights, velocities, alpha=-lr)
