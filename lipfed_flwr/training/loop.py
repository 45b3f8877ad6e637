"""The one local training loop. It never asks which method it runs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.optim.sgd import sgd

from lipfed_flwr.data.examples import Batch
from lipfed_flwr.training.hooks import Step, TrainingHooks, Turn


def train(turn: Turn, hooks: Sequence[TrainingHooks]) -> Tensor:
    """Run SGD on mean cross-entropy plus the hooks' terms, and return the summed loss.

    The sum stays on the device. It is finite only if every step's loss was.
    """
    settings, model = turn.settings, turn.model
    parameters = list(turn.parameters.values())
    for parameter in parameters:  # so that hooks find a gradient even on an unused parameter
        parameter.grad = torch.zeros_like(parameter)
    momenta: list[Tensor | None] = [None] * len(parameters)
    total = torch.zeros((), device=turn.device)
    model.train()

    for batch in _batches(turn):
        for hook in hooks:
            batch = hook.transform_batch(batch)
        with _precision(turn):
            logits = model(batch.features)
        logits = logits.to(parameters[0].dtype)  # so that every loss term is in full precision
        step = Step(batch, logits, cross_entropy(logits, batch.labels, reduction="none"))
        loss = step.losses.mean()
        for hook in hooks:
            if (term := hook.loss_term(step)) is not None:
                loss = loss + term

        model.zero_grad(set_to_none=False)
        loss.backward()
        if settings.max_gradient_norm:
            clip_grad_norm_(parameters, settings.max_gradient_norm)
        for hook in hooks:
            hook.correct_gradients()
        _sgd_step(turn, momenta)
        total += loss.detach()
        turn.steps += 1
    return total


def _precision(turn: Turn) -> AbstractContextManager[object]:
    if (
        turn.settings.precision == "bfloat16"
    ):  # it has float32's range, so no loss scaling is needed
        return torch.autocast(turn.device.type, torch.bfloat16)
    return nullcontext()


def _batches(turn: Turn) -> Iterator[Batch]:
    settings, size = turn.settings, len(turn.examples)
    generator = turn.random("shuffle")
    # A last batch of one example joins the one before it: BatchNorm cannot train on one.
    starts = range(settings.batch_size, size - (settings.batch_size > 1), settings.batch_size)
    for local_epoch in range(settings.local_epochs):
        epoch = (turn.round - 1) * settings.local_epochs + local_epoch
        for rows in np.split(generator.permutation(size), starts):
            yield turn.examples.batch(rows, epoch).to(turn.device)


@torch.no_grad()
def _sgd_step(turn: Turn, momenta: list[Tensor | None]) -> None:
    # The class torch.optim.SGD does the same, but first imports the compiler, for seconds.
    parameters: list[Tensor] = list(turn.parameters.values())
    sgd(
        parameters,
        [parameter.grad for parameter in parameters],  # type: ignore[misc]
        momenta,
        foreach=True,
        lr=turn.settings.learning_rate,
        momentum=turn.settings.momentum,
        weight_decay=turn.settings.weight_decay,
        dampening=0,
        nesterov=False,
        maximize=False,
    )
