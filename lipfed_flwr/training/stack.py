"""Several clients in one step of the training loop, since a small step costs the same at any size.

The loop sees one model, whose parameters have a row for each client, and one batch. Its loss is the
sum of the clients' own, so each row gets the gradient that its client would have got alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lipfed_flwr.core.types import Indices, Weights
from lipfed_flwr.data.examples import Batch, joined_batch, sent_to
from lipfed_flwr.training.hooks import TrainingHooks, Turn
from lipfed_flwr.training.kernels.fused import FusedSequential, has_hooks
from lipfed_flwr.training.loop import Steps, epochs, example_weights, margins_of, train_to_finite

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
    turns: Sequence[Turn],
    hooks: Sequence[Sequence[TrainingHooks]],
    steps: Sequence[int | None],
    *common: Callable[[Turn], TrainingHooks],
) -> list[Weights]:
    """Return each turn's trained weights. A model that the turns share stays as it is.

    Args:
        turns: With the same settings, and models that `can_be_stacked`.
        hooks: Each turn's, which may only weight examples.
        steps: Each turn's, as for `train`.
        common: Make hooks that act on the whole stack, and on each of its values alike.
    """
    members = [_Member(*each) for each in zip(turns, hooks, steps, strict=True)]
    # Those with steps left are then always the first.
    stack = _Stack(sorted(members, key=lambda member: -len(member.batches)))
    train_to_finite(stack.turn, [stack, *(make(stack.turn) for make in common)], stack)
    stack.settle()
    return [member.trained for member in members]


class _Member:
    def __init__(self, turn: Turn, hooks: Sequence[TrainingHooks], steps: int | None) -> None:
        self.turn, self.hooks, self.trained = turn, hooks, Weights()
        self.batches: list[Indices] = [rows for _, parts in epochs(turn, steps) for rows in parts]


class _Models(nn.Module):
    """Takes features of clients by rows, for the first clients. Returns all their rows' logits."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.names, first = [name for name, _ in models[0].named_parameters()], deepcopy(models[0])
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
        logits: Tensor = self._call(dict(zip(self.names, rows, strict=True)), features)
        return logits.flatten(0, 1)


class _Stack(Steps, TrainingHooks):
    """In its batches, group g of the member at place k is group k G + g."""

    are_stacked = True

    def __init__(self, members: list[_Member]) -> None:
        first = members[0].turn
        self._members, self._active = members, len(members)
        self._models = _Models([member.turn.model for member in members])
        super().__init__(replace(first, model=self._models, steps=0), len(members[0].batches))
        self._groups, self._finished = len(first.task.groups), list[list[Tensor]]()
        self._has_own_weights = any(  # all members have hooks of the same classes
            type(hook).example_weights is not TrainingHooks.example_weights
            for hook in members[0].hooks
        )
        margins = [margins_of(member.hooks) for member in members]
        if some := [each for each in margins if each is not None]:
            none = torch.zeros_like(some[0])
            self._group_margins = torch.cat([none if each is None else each for each in margins])

    def batches(self) -> Iterator[Batch]:
        width = max(len(rows) for member in self._members for rows in member.batches)
        for end in sorted({len(member.batches) for member in self._members}):
            active = [member for member in self._members if len(member.batches) >= end]
            self._keep_all_from(len(active))
            values = len(active) * width * math.prod(self.turn.task.input_shape)
            at_once = max(_GATHERED_VALUES // values, 1)
            for start in range(self.turn.steps, end, at_once):
                yield from self._gathered(active, slice(start, min(start + at_once, end)))

    def _gathered(self, members: list[_Member], steps: slice) -> Iterator[Batch]:
        """Yield these steps' batches. A short one is filled up with its first row, without weight."""
        parts = [rows for member in members for rows in member.batches[steps]]
        shape, device = (len(members), steps.stop - steps.start), self.turn.device
        sizes = np.array([len(rows) for rows in parts])[:, None]
        is_real = np.arange(width := sizes.max()) < sizes
        places = (sizes.cumsum() - sizes[:, 0])[:, None] + np.arange(width) * is_real
        rows = np.concatenate(parts)[places].reshape(len(members), -1)
        own = [(member.turn.examples, each) for member, each in zip(members, rows, strict=True)]
        features, labels, groups = (
            t.unflatten(0, (*shape, -1)) for t in joined_batch(own).to(device)
        )
        numbered = groups + self._groups * torch.arange(len(members), device=device)[:, None, None]
        # The loop takes the mean over all rows, and each member needs that over its own.
        shares = torch.from_numpy((is_real * len(members) * width / sizes).astype(np.float32))
        shares, sizes = sent_to(device, shares.view(*shape, -1)), sizes.reshape(shape)
        for step in range(shape[1]):
            self._now = Batch(features[:, step], labels[:, step], groups[:, step])
            self._shares, self._sizes = shares[:, step], sizes[:, step]
            yield Batch(features[:, step], labels[:, step].flatten(), numbered[:, step].flatten())

    def example_weights(self, batch: Batch) -> Tensor:
        for place, member in enumerate(
            self._members[: self._active] if self._has_own_weights else ()
        ):
            member.turn.steps, size = self.turn.steps, self._sizes[place]
            own = Batch(*(each[place, :size] for each in self._now))
            if (weights := example_weights(own, member.hooks)) is not None:
                self._shares[place, :size] *= weights
        return self._shares.flatten()

    def _keep_all_from(self, place: int) -> None:
        """Set aside the rows of members that are done, which momentum and decay would move on."""
        self._finished.insert(
            0, [rows.data[place : self._active].clone() for rows in self._models.rows]
        )
        self._active = place

    def settle(self) -> None:
        self._keep_all_from(0)
        arrays = {}
        for place, (name, rows) in enumerate(
            zip(self._models.names, self._models.rows, strict=True)
        ):
            rows.data.copy_(torch.cat([part[place] for part in self._finished]))
            arrays[name] = rows.data.cpu().numpy().copy(order="C")
        for place, member in enumerate(self._members):
            member.trained = {name: array[place] for name, array in arrays.items()}
            member.turn.steps = len(member.batches)
