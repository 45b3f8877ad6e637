"""The one local training loop. It never asks which method it runs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.data.examples import Batch
from lipfed_flwr.training.augmentation import augmented
from lipfed_flwr.training.hooks import Step, TrainingHooks, Turn
from lipfed_flwr.training.optimizers import clip_gradients, new_optimizer
from lipfed_flwr.training.schedule import batch_starts
from lipfed_flwr.training.weights import all_finite, get_weights


def seed_torch(turn: Turn) -> None:
    """For dropout, and whatever else a model or a hook draws from PyTorch's global generator."""
    seed = derive_seed(turn.own_seed or turn.settings.seed, "torch", turn.client, turn.round)
    torch.default_generator.manual_seed(seed)
    if turn.device.type == "cuda":
        torch.cuda.manual_seed(seed)


def train_to_finite(turn: Turn, hooks: Sequence[TrainingHooks], steps: int | None = None) -> None:
    """Train, and raise `RunError` if that diverges."""
    loss = train(turn, hooks, steps)
    if not (loss.isfinite() and all_finite(get_weights(turn.model).values())):
        raise RunError("the training loss is not finite. Lower learning-rate.")


def train(turn: Turn, hooks: Sequence[TrainingHooks], steps: int | None = None) -> Tensor:
    """Minimise the weighted cross-entropy plus the hooks' terms, and return the summed loss.

    The sum stays on the device. It is finite only if every step's loss was.
    `steps` takes the place of `local-epochs`.
    """
    settings, model = turn.settings, turn.model
    by_label = turn.class_weights
    class_weights = None if by_label is None else torch.tensor(by_label, device=turn.device)
    parameters = list(turn.parameters.values())
    for parameter in parameters:  # so that hooks find a gradient even on an unused parameter
        parameter.grad = torch.zeros_like(parameter)
    take_step = new_optimizer([*parameters], settings)
    total = torch.zeros((), device=turn.device)
    is_mixed = settings.precision == "bfloat16"  # it has float32's range, so needs no loss scaling
    model.train()

    for batch in islice(_batches(turn, is_endless=steps is not None), steps):
        if settings.augment:
            batch = augmented(batch, settings.augment, turn.random("augment"))
        for hook in hooks:
            batch = hook.transform_batch(batch)
        with torch.autocast(turn.device.type, torch.bfloat16) if is_mixed else nullcontext():
            given = [own for hook in hooks if (own := hook.training_logits(batch)) is not None]
            logits = given[0] if given else model(batch.features)
        logits = logits.to(parameters[0].dtype)  # so that every loss term is in full precision
        margins = [own for hook in hooks if (own := hook._margins_for(batch)) is not None]
        shifted = logits - margins[0] if margins else logits
        step = Step(batch, logits, cross_entropy(shifted, batch.labels, reduction="none"))
        loss = weighted_loss(step, hooks, class_weights)
        for hook in hooks:
            if (term := hook.loss_term(step)) is not None:
                loss = loss + term

        torch._foreach_zero_(_gradients(parameters))
        loss.backward()
        if settings.max_gradient_norm:
            clip_gradients(_gradients(parameters), settings.max_gradient_norm)
        for hook in hooks:
            hook.correct_gradients()
        take_step(math.prod(hook._rate_factor() for hook in hooks))
        total += loss.detach()
        turn.steps += 1
    return total


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def weighted_loss(
    step: Step, hooks: Sequence[TrainingHooks], by_label: Tensor | None = None
) -> Tensor:
    """Return mean(w * loss). An example's w is the product of its label's and the hooks' weights."""
    factors = [] if by_label is None else [by_label[step.batch.labels]]
    factors += [w for hook in hooks if (w := hook.example_weights(step.batch)) is not None]
    if not factors:
        return step.losses.mean()
    if any(getattr(factor, "shape", None) != step.losses.shape for factor in factors):
        raise RunError("example_weights must return a tensor with one number per example.")
    weights = math.prod(factors[1:], start=factors[0])
    return (weights.to(step.losses.dtype) * step.losses).mean()


def _batches(turn: Turn, is_endless: bool = False) -> Iterator[Batch]:
    settings, size = turn.settings, len(turn.examples)
    generator = turn.random("shuffle")
    starts = batch_starts(size, settings.batch_size)[1:]
    for local_epoch in count() if is_endless else range(settings.local_epochs):
        epoch = (turn.round - 1) * settings.local_epochs + local_epoch
        for batch in turn.examples.batches(np.split(generator.permutation(size), starts), epoch):
            yield batch.to(turn.device)
