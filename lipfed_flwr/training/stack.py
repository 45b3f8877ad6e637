"""Several clients in one step of the training loop, since a small step costs the same at any size.

The loop sees one model, whose parameters have a row for each client, and one batch. Its loss is the
sum of the clients' own, so each row gets the gradient that its client would have got alone.
"""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lipfed_flwr.core.types import Indices, Weights
from lipfed_flwr.data.examples import Batch, joined_batch, sent_to
from lipfed_flwr.training.hooks import TrainingHooks, Turn
from lipfed_flwr.training.kernels.fused import FusedSequential, has_hooks
from lipfed_flwr.training.loop import Loop, epochs, example_weights, margins_of

# These keep no state, draw no random numbers and never mix examples, so padding changes nothing.
_LAYERS = {nn.Sequential, FusedSequential, nn.Linear, nn.Flatten, nn.Identity, nn.LayerNorm}
_LAYERS |= {nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid}
_LAYERS |= {nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.GroupNorm}
_GATHERED_VALUES = 2**21


def can_be_stacked(model: nn.Module) -> bool:
    """A class of the user's own could do anything, and so could a hook."""
    names = [name for name, each in model.named_parameters() if each.requires_grad]
    return (
        names == list(model.state_dict())
        and all(
            type(layer) in _LAYERS and "forward" not in vars(layer) and not has_hooks(layer)
            for layer in model.modules()
        )
        and not any(each._backward_hooks for each in model.parameters())
    )


def train_together(
    turns: Sequence[Turn], hooks: Sequence[Sequence[TrainingHooks]]
) -> list[Weights]:
    """Return each turn's trained weights. A model that the turns share stays as it is.

    The turns have the same settings and models that `can_be_stacked`. Hooks may only weight examples.
    """
    members = [
        _Member(turn, own, [rows for _, parts in epochs(turn) for rows in parts])
        for turn, own in zip(turns, hooks, strict=True)
    ]
    order = np.argsort([-len(member.batches) for member in members], kind="stable")
    stacked = _Stack([members[k] for k in order]).train().values()
    for member in members:
        member.turn.steps = len(member.batches)
    arrays = dict(zip(turns[0].model.state_dict(), stacked, strict=True))
    return [{name: rows[place] for name, rows in arrays.items()} for place in order.argsort()]


class _Member(NamedTuple):
    turn: Turn
    hooks: Sequence[TrainingHooks]
    batches: list[Indices]


class _Models(nn.Module):
    """Takes features of clients by rows, for the first clients. Returns all their rows' logits."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self._names, first = list(models[0].state_dict()), deepcopy(models[0])
        own = {model: list(model.parameters()) for model in set(models)}
        columns = zip(*(own[model] for model in models), strict=True)
        self.rows = nn.ParameterList(torch.stack(each).detach() for each in columns)
        self._call = torch.vmap(lambda one, rows: torch.func.functional_call(first, one, rows))
        # Where each client has a model of its own, its hooks see that train.
        for place, model in enumerate(models if len(own) == len(models) else ()):
            for parameter, rows in zip(own[model], self.rows, strict=True):
                parameter.data = rows.data[place]

    def forward(self, features: Tensor) -> Tensor:
        active = len(features)
        rows = (each if active == len(each) else each[:active] for each in self.rows)
        logits: Tensor = self._call(dict(zip(self._names, rows, strict=True)), features)
        return logits.flatten(0, 1)


class _Stack(Loop):
    """The members with the most steps come first. Group g of member k is group k G + g of a batch."""

    def __init__(self, members: list[_Member]) -> None:
        models = _Models([member.turn.model for member in members])
        super().__init__(replace(members[0].turn, model=models, steps=0))
        self._members = members
        self._has_own_weights = any(  # all members have hooks of the same classes
            type(hook).example_weights is not TrainingHooks.example_weights
            for hook in members[0].hooks
        )
        margins = [margins_of(member.hooks) for member in members]
        if some := [each for each in margins if each is not None]:
            none = torch.zeros_like(some[0])
            self.margins = torch.cat([none if each is None else each for each in margins])

    def norms(self, gradients: list[Tensor]) -> list[Tensor]:
        return [torch.linalg.vector_norm(each.flatten(1), dim=1) for each in gradients]

    def factors(self, batch: Batch) -> list[Tensor]:
        return [*super().factors(batch), self._shares.flatten()]

    def batches(self) -> Iterator[Batch]:
        lengths = np.array([len(member.batches) for member in self._members])
        width = max(len(rows) for member in self._members for rows in member.batches)
        at_the_end = {rows: torch.empty_like(rows) for rows in self.parameters}
        for end in sorted(set(lengths)):
            active = self._members[: (lengths >= end).sum()]
            values = len(active) * width * math.prod(self.turn.task.input_shape)
            at_once = max(_GATHERED_VALUES // values, 1)
            for start in range(self.turn.steps, end, at_once):
                yield from self._gathered(active, slice(start, min(start + at_once, end)))
            done = slice((lengths > end).sum(), len(active))
            for rows, kept in at_the_end.items():  # momentum and decay will move these on
                kept[done] = rows.data[done]
        for rows, kept in at_the_end.items():
            rows.data.copy_(kept)

    def _gathered(self, members: list[_Member], steps: slice) -> Iterator[Batch]:
        """Yield these steps' batches. A short one is filled up with its first row, without weight."""
        parts = [rows for member in members for rows in member.batches[steps]]
        shape, device = (len(members), steps.stop - steps.start, -1), self.turn.device
        sizes = np.array([len(rows) for rows in parts])[:, None]
        is_real = np.arange(width := sizes.max()) < sizes
        places = (sizes.cumsum() - sizes[:, 0])[:, None] + np.arange(width) * is_real
        rows = np.concatenate(parts)[places].reshape(len(members), -1)
        own = [(member.turn.examples, each) for member, each in zip(members, rows, strict=True)]
        features, labels, groups = (t.unflatten(0, shape) for t in joined_batch(own).to(device))
        firsts = len(self.turn.task.groups) * torch.arange(len(members), device=device)
        numbered = groups + firsts[:, None, None]
        # The loop takes the mean over all rows, and each member needs that over its own.
        shares = torch.from_numpy((is_real * len(members) * width / sizes).astype(np.float32))
        shares = sent_to(device, shares.view(shape))
        for step in range(shape[1]):
            self._shares = shares[:, step]
            for place, member in enumerate(members if self._has_own_weights else ()):
                member.turn.steps, size = self.turn.steps, len(member.batches[self.turn.steps])
                batch = Batch(*(each[place, step, :size] for each in (features, labels, groups)))
                for factor in example_weights(batch, member.hooks):
                    self._shares[place, :size] *= factor
            yield Batch(features[:, step], labels[:, step].flatten(), numbered[:, step].flatten())
