"""The one local training loop. It never asks which method it runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.core.types import Indices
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


def train_to_finite(
    turn: Turn, hooks: Sequence[TrainingHooks], steps: "int | Steps | None" = None
) -> None:
    """Train, and raise `RunError` if that diverges."""
    loss = train(turn, hooks, steps)
    if not (loss.isfinite() and all_finite(get_weights(turn.model).values())):
        raise RunError("the training loss is not finite. Lower learning-rate.")


class Steps:
    """Where the loop gets its batches and gradients. A stack and a private turn have their own."""

    are_stacked = False

    def __init__(self, turn: Turn, count: int | None) -> None:
        self.turn, self.count = turn, count
        by_label = turn.class_weights
        self.by_label = None if by_label is None else torch.tensor(by_label, device=turn.device)

    def batches(self) -> Iterator[Batch]:
        for epoch, parts in epochs(self.turn, self.count):
            yield from (
                each.to(self.turn.device) for each in self.turn.examples.batches(parts, epoch)
            )

    def mean_loss(self, step: Step, hooks: Sequence[TrainingHooks]) -> Tensor:
        return weighted_loss(step, hooks, self.by_label)

    def set_gradients(self, batch: Batch, loss_of: Callable[[Batch], Tensor]) -> Tensor:
        """Leave the clipped gradients on the parameters, and return the loss."""
        loss, parameters = loss_of(batch), self.turn.parameters.values()
        gradients = [each.grad for each in parameters if each.grad is not None]
        torch._foreach_zero_(gradients)
        loss.backward()
        if max_norm := self.turn.settings.max_gradient_norm:
            clip_gradients(gradients, max_norm, self.are_stacked)
        return loss.detach()


def train(turn: Turn, hooks: Sequence[TrainingHooks], steps: int | Steps | None = None) -> Tensor:
    """Minimise the weighted cross-entropy plus the hooks' terms, and return the summed loss.

    The sum stays on the device. It is finite only if every step's loss was.
    A number of `steps` takes the place of `local-epochs`.
    """
    settings, model = turn.settings, turn.model
    source = steps if isinstance(steps, Steps) else Steps(turn, steps)
    parameters = list(turn.parameters.values())
    for parameter in parameters:  # so that hooks find a gradient even on an unused parameter
        parameter.grad = torch.zeros_like(parameter)
    take_step = new_optimizer([*parameters], settings)
    total = torch.zeros((), device=turn.device)
    is_mixed = settings.precision == "bfloat16"  # it has float32's range, so needs no loss scaling
    margins = margins_of(hooks)
    model.train()

    def loss_of(batch: Batch) -> Tensor:
        with torch.autocast(turn.device.type, torch.bfloat16) if is_mixed else nullcontext():
            given = [own for hook in hooks if (own := hook.training_logits(batch)) is not None]
            logits = given[0] if given else model(batch.features)
        logits = logits.to(parameters[0].dtype)  # so that every loss term is in full precision
        shifted = logits if margins is None else logits - margins.index_select(0, batch.groups)
        step = Step(batch, logits, cross_entropy(shifted, batch.labels, reduction="none"))
        loss = source.mean_loss(step, hooks)
        for hook in hooks:
            if (term := hook.loss_term(step)) is not None:
                loss = loss + term
        return loss

    for batch in source.batches():
        if settings.augment:
            batch = augmented(batch, settings.augment, turn.random("augment"))
        for hook in hooks:
            batch = hook.transform_batch(batch)
        total += source.set_gradients(batch, loss_of)
        for hook in hooks:
            hook.correct_gradients()
        take_step(math.prod(hook._rate_factor() for hook in hooks))
        turn.steps += 1
    return total


def margins_of(hooks: Sequence[TrainingHooks]) -> Tensor | None:
    return next((hook._group_margins for hook in hooks if hook._group_margins is not None), None)


def weighted_loss(
    step: Step, hooks: Sequence[TrainingHooks], by_label: Tensor | None = None
) -> Tensor:
    """Return mean(w * loss). An example's w is the product of its label's and the hooks' weights."""
    if (weights := example_weights(step.batch, hooks, by_label)) is None:
        return step.losses.mean()
    return (weights.to(step.losses.dtype) * step.losses).mean()


def example_weights(
    batch: Batch, hooks: Sequence[TrainingHooks], by_label: Tensor | None = None
) -> Tensor | None:
    factors = [] if by_label is None else [by_label[batch.labels]]
    factors += [w for hook in hooks if (w := hook.example_weights(batch)) is not None]
    if any(getattr(factor, "shape", None) != batch.groups.shape for factor in factors):
        raise RunError("example_weights must return a tensor with one number per example.")
    return math.prod(factors[1:], start=factors[0]) if factors else None


def epochs(turn: Turn, steps: int | None) -> Iterator[tuple[int, list[Indices]]]:
    """Yield each epoch's number and the rows of its batches, for `steps` or else `local-epochs`."""
    settings, size = turn.settings, len(turn.examples)
    cuts = list(pairwise([*batch_starts(size, settings.batch_size), size]))
    left = settings.local_epochs * len(cuts) if steps is None else steps
    for local_epoch, done in enumerate(range(0, left, len(cuts))):
        epoch = (turn.round - 1) * settings.local_epochs + local_epoch
        order = turn.random("shuffle").permutation(size) if len(cuts) > 1 else np.arange(size)
        yield epoch, [order[start:end] for start, end in cuts[: left - done]]
