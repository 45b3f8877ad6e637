"""The one local training loop, and its optimisers. It never asks which method it runs."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.adam import adam

from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.core.types import Indices, Weights
from lipfed_flwr.data.examples import Batch
from lipfed_flwr.training.augmentation import augmented
from lipfed_flwr.training.hooks import Step, TrainingHooks, Turn
from lipfed_flwr.training.schedule import batch_starts
from lipfed_flwr.training.weights import all_finite, get_weights


def seed_torch(turn: Turn) -> None:
    """For dropout, and whatever else a model or a hook draws from PyTorch's global generator."""
    seed = derive_seed(turn.own_seed or turn.settings.seed, "torch", turn.client, turn.round)
    torch.default_generator.manual_seed(seed)
    if turn.device.type == "cuda":
        torch.cuda.manual_seed(seed)


class Loop:
    """Minimises the weighted cross-entropy plus the hooks' terms, on `turn.model` in place.

    A stack and a private turn are subclasses, with batches, weights and gradients of their own.
    """

    def __init__(self, turn: Turn, hooks: Sequence[TrainingHooks] = ()) -> None:
        self.turn, self.hooks = turn, hooks
        self.margins = margins_of(hooks)
        self.parameters: list[Any] = list(turn.parameters.values())
        by_label = turn.class_weights
        self._by_label = None if by_label is None else torch.tensor(by_label, device=turn.device)

    def train(self) -> Weights:
        """Return the trained weights, or raise `RunError` if they diverge."""
        loss = self.take_steps()
        weights = get_weights(self.turn.model)
        if not (loss.isfinite() and all_finite(weights.values())):
            raise RunError("the training loss is not finite. Lower learning-rate.")
        return weights

    def take_steps(self) -> Tensor:
        """Return the summed loss, which stays on the device."""
        turn, settings = self.turn, self.turn.settings
        for parameter in self.parameters:  # so that hooks find a gradient even on an unused one
            parameter.grad = torch.zeros_like(parameter)
        optimizer = _Optimizer(self.parameters, settings)
        total = torch.zeros((), device=turn.device)
        turn.model.train()
        for batch in self.batches():
            if settings.augment:
                batch = augmented(batch, settings.augment, turn.random("augment"))
            for hook in self.hooks:
                batch = hook.transform_batch(batch)
            total += self.set_gradients(batch)
            for hook in self.hooks:
                hook.correct_gradients()
            optimizer.step(1 - turn.steps / turn.fades_over)
            turn.steps += 1
        return total

    def batches(self) -> Iterator[Batch]:
        for epoch, parts in epochs(self.turn):
            for batch in self.turn.examples.batches(parts, epoch):
                yield batch.to(self.turn.device)

    def set_gradients(self, batch: Batch) -> Tensor:
        """Leave the clipped gradients on the parameters, and return the loss."""
        loss = self.loss(batch)
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        torch._foreach_zero_(gradients)
        loss.backward()
        if max_norm := self.turn.settings.max_gradient_norm:
            # As `clip_grad_norm_`, whose checks take longer than a small model's whole step.
            norm = torch.linalg.vector_norm(torch.stack(self.norms(gradients)), dim=0)
            # Asking a GPU whether there is anything to clip would make the host wait.
            if not (norm.is_cpu and norm.max().item() + 1e-6 < 0.99 * max_norm):
                factors = (max_norm / (norm + 1e-6)).clamp(max=1)
                for each in gradients:  # a stack has a factor for each row
                    (each.movedim(0, -1) if factors.ndim else each).mul_(factors)
        return loss.detach()

    def norms(self, gradients: list[Tensor]) -> Any:
        return torch._foreach_norm(gradients)

    def loss(self, batch: Batch) -> Tensor:
        turn, hooks = self.turn, self.hooks
        is_mixed = turn.settings.precision == "bfloat16"  # its range needs no loss scaling
        with torch.autocast(turn.device.type, torch.bfloat16) if is_mixed else nullcontext():
            given = [own for hook in hooks if (own := hook.training_logits(batch)) is not None]
            logits = given[0] if given else turn.model(batch.features)
        logits = shifted = logits.to(self.parameters[0].dtype)  # every term is in full precision
        if self.margins is not None:
            shifted = logits - self.margins.index_select(0, batch.groups)
        step = Step(batch, logits, cross_entropy(shifted, batch.labels, reduction="none"))
        loss = weighted_mean(step.losses, self.factors(batch))
        for hook in hooks:
            if (term := hook.loss_term(step)) is not None:
                loss = loss + term
        return loss

    def factors(self, batch: Batch) -> list[Tensor]:
        """Return all that multiplies each example's loss: its label's weight, and the hooks'."""
        by_label = [] if self._by_label is None else [self._by_label[batch.labels]]
        return by_label + example_weights(batch, self.hooks)


def margins_of(hooks: Sequence[TrainingHooks]) -> Tensor | None:
    return next((hook._group_margins for hook in hooks if hook._group_margins is not None), None)


def example_weights(batch: Batch, hooks: Sequence[TrainingHooks]) -> list[Tensor]:
    factors = [own for hook in hooks if (own := hook.example_weights(batch)) is not None]
    if any(getattr(factor, "shape", None) != batch.groups.shape for factor in factors):
        raise RunError("example_weights must return a tensor with one number per example.")
    return factors


def weighted_mean(losses: Tensor, factors: list[Tensor]) -> Tensor:
    return (reduce(torch.mul, factors).to(losses.dtype) * losses if factors else losses).mean()


def epochs(turn: Turn) -> Iterator[tuple[int, list[Indices]]]:
    """Yield each epoch's number, and the rows of its batches."""
    settings, size = turn.settings, len(turn.examples)
    cuts = list(pairwise([*batch_starts(size, settings.batch_size), size]))
    steps = settings.local_epochs * len(cuts) if turn.planned_steps is None else turn.planned_steps
    for local_epoch, done in enumerate(range(0, steps, len(cuts))):
        epoch = (turn.round - 1) * settings.local_epochs + local_epoch
        order = turn.random("shuffle").permutation(size) if len(cuts) > 1 else np.arange(size)
        yield epoch, [order[start:end] for start, end in cuts[: steps - done]]


class _Optimizer:
    """The classes in torch.optim do the same, but first import the compiler, for seconds."""

    def __init__(self, parameters: list[Tensor], settings: TrainingSettings) -> None:
        self._parameters, self._settings = parameters, settings
        self._means = [torch.zeros_like(each) for each in parameters]
        is_adam = settings.optimizer != "sgd"
        self._squares = [torch.zeros_like(each) for each in parameters] if is_adam else []
        self._counts = [torch.zeros(()) for _ in self._squares]

    @torch.no_grad()
    def step(self, factor: float) -> None:
        """The factor is on the gradients or, since Adam divides by their size, on its rate."""
        parameters, means, settings = self._parameters, self._means, self._settings
        gradients: Any = [each.grad for each in parameters]
        rate, momentum, decay = settings.learning_rate, settings.momentum, settings.weight_decay
        if settings.optimizer == "sgd":  # v <- momentum v + g + decay w, then w <- w - rate v
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            if decay:
                gradients = torch._foreach_add(gradients, parameters, alpha=decay)
            torch._foreach_mul_(means, momentum)
            torch._foreach_add_(means, gradients)
            torch._foreach_add_(parameters, means, alpha=-rate)
            return
        adam(
            parameters,
            gradients,
            exp_avgs=means,
            exp_avg_sqs=self._squares,
            max_exp_avg_sqs=[],
            state_steps=self._counts,
            lr=rate * factor,
            weight_decay=decay,
            decoupled_weight_decay=settings.optimizer == "adamw",
            beta1=momentum,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            foreach=True,
            maximize=False,
        )
