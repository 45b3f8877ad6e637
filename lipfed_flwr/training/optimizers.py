"""`optimizer`. An optimiser's state lasts for one turn."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from lipfed_flwr.config.sections import TrainingSettings


def clip_gradients(gradients: list[Tensor], max_norm: float, are_stacked: bool = False) -> None:
    """Do as `clip_grad_norm_`, whose checks take longer than a small model's whole step.

    Stacked gradients have a row for each client, which is clipped by its own norm.
    """
    norms = (
        [torch.linalg.vector_norm(each.flatten(1), dim=1) for each in gradients]
        if are_stacked
        else torch._foreach_norm(gradients)
    )
    norm = torch.linalg.vector_norm(torch.stack(norms), dim=0)
    # Asking a GPU would make the host wait.
    if norm.is_cpu and norm.max().item() + 1e-6 < 0.99 * max_norm:
        return
    factors = (max_norm / (norm + 1e-6)).clamp(max=1)
    for each in gradients:
        (each.movedim(0, -1) if are_stacked else each).mul_(factors)


def new_optimizer(parameters: list[Tensor], settings: TrainingSettings) -> Callable[[float], None]:
    """Return a function that takes one step, at a factor of the learning rate.

    The classes in torch.optim do the same, but first import the compiler, for seconds.
    """
    means = [torch.zeros_like(each) for each in parameters]
    squares = [torch.zeros_like(each) for each in parameters if settings.optimizer != "sgd"]
    counts = [torch.zeros(()) for _ in squares]
    momentum, decay = settings.momentum, settings.weight_decay

    @torch.no_grad()
    def step(factor: float) -> None:
        gradients: Any = [each.grad for each in parameters]
        rate = settings.learning_rate * factor
        if settings.optimizer == "sgd":  # v <- momentum v + g + decay w, then w <- w - rate v
            if decay:
                gradients = torch._foreach_add(gradients, parameters, alpha=decay)
            torch._foreach_mul_(means, momentum)
            torch._foreach_add_(means, gradients)
            torch._foreach_add_(parameters, means, alpha=-rate)
        else:
            (adam if settings.optimizer == "adam" else adamw)(
                parameters,
                gradients,
                exp_avgs=means,
                exp_avg_sqs=squares,
                max_exp_avg_sqs=[],
                state_steps=counts,
                lr=rate,
                weight_decay=decay,
                beta1=momentum,
                beta2=0.999,
                eps=1e-8,
                amsgrad=False,
                foreach=True,
                maximize=False,
            )

    return step
