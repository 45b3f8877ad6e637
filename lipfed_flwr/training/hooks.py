"""Where a method can step into a client's training."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Floats, Payload
from lipfed_flwr.data.examples import Batch, Examples
from lipfed_flwr.data.fewest import Fewest
from lipfed_flwr.data.layouts import positive_index
from lipfed_flwr.training.statistics import GroupLosses, Released, too_few_for_a_mean
from lipfed_flwr.training.weights import get_logits, get_weights, trainable_parameters, with_weights

if TYPE_CHECKING:  # an exact method's turn does without PyTorch
    import torch
    from torch import Tensor, nn

MEASURED_PER_GROUP = 150


@dataclass
class Turn:
    """One client's part in one round, which counts from 1. A method finds it in `self.turn`."""

    settings: Settings
    """The run's, but with this round's `learning_rate` if there is a `schedule`."""
    task: Task
    client: int
    round: int
    model: nn.Module
    examples: Examples
    received: Payload = field(default_factory=dict)
    """What the server sent beside the model."""
    state: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Arrays that stay with this client until its next turn. Change them in place."""
    released: Released | None = None
    """With privacy on, the noisy statistics: all that a reply may be made from."""
    class_weights: Floats | None = None
    """Each label's factor on the loss, if `class-weight` is set. The training loop applies it."""
    site: SiteModel = field(default_factory=SiteModel)
    """This site's own part of the model, which stays with it. Change it in place."""
    held_out: Examples | None = None
    """The training examples that a part keeps out of `examples`, if there are any."""
    steps: int = 0
    """Optimiser steps taken so far in this turn."""
    planned_steps: int | None = None
    """The steps that the turn will take. None: `local-epochs` passes over `examples`."""
    fades_over: float = math.inf
    """The steps over which their length falls to 0, so that a model ends on no one batch's noise."""
    own_seed: int | None = None
    """A node's secret for this turn's random draws, so that the server cannot repeat them."""
    stack: Sequence[Turn] = field(init=False, default=(), repr=False, compare=False)
    """The turns that share this one's `model`, and are measured with it."""
    _streams: dict[str, np.random.Generator] = field(init=False, default_factory=dict, repr=False)
    _losses: GroupLosses | None = field(init=False, default=None, repr=False)

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """The model's trainable parameters."""
        return trainable_parameters(self.model)

    @cached_property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def group_sizes(self) -> NDArray[np.int64]:
        """This client's training examples per group."""
        return self.examples.group_sizes(len(self.task.groups))

    @property
    def fewest(self) -> Fewest:
        """`hide-below` on `examples`. What a reply says of some of them has to pass it."""
        return Fewest(self.settings.hide_below, self.examples.people)

    def require_enough_people(self) -> None:
        """Refuse the turn if a mean over all of `examples` would describe too few people."""
        if not self.fewest.are_enough(np.ones(len(self.examples), bool)):
            raise too_few_for_a_mean(self.settings.hide_below)

    @property
    def positive(self) -> int:
        """With two labels, the place of the positive one."""
        return positive_index(self.task.labels, self.settings.positive)

    def site_model(self) -> nn.Module:
        """Return a copy of `model` with this site's own weights."""
        return with_weights(self.model, self.site.weights)

    def keep(self, model: nn.Module) -> None:
        """Make all of this model's weights the site's own."""
        self.site.weights = get_weights(model)

    def logits(self, model: nn.Module, examples: Examples) -> NDArray[Any]:
        """Return a model's logits in eval mode, a row for each example."""
        return get_logits(model, examples) if examples else np.zeros((0, len(self.task.labels)))

    def received_model_losses(self) -> GroupLosses:
        """Measure the global model on a fixed sample of the training data, before training."""
        if self._losses is None:
            from lipfed_flwr.training.evaluation import outcomes_of_each

            if self.steps:
                raise RuntimeError("The received model must be measured before training starts.")
            turns = self.stack or [self]
            found = outcomes_of_each(self.model, [(t.examples, t.measured_rows) for t in turns])
            for turn, own in zip(turns, found, strict=True):
                turn._losses = GroupLosses.of(
                    own.losses,
                    own.correct,
                    own.groups,
                    turn.group_sizes,
                    turn.fewest.among(turn.measured_rows),
                )
        assert self._losses
        return self._losses

    @cached_property
    def measured_rows(self) -> NDArray[np.int64]:
        """The examples that stand for each group: 150 at most, or about 1,500 in all if that is more."""
        groups = self.examples.groups
        present = (sizes := np.bincount(groups)).nonzero()[0]
        limit = max(MEASURED_PER_GROUP, 10 * MEASURED_PER_GROUP // len(present))
        if sizes.max() <= limit:
            return np.arange(len(groups))
        order = stream(self.settings.seed, "measured", self.client).permutation(len(groups))
        return np.sort(np.concatenate([order[groups[order] == group][:limit] for group in present]))

    def random(self, purpose: str) -> np.random.Generator:
        """Return this turn's generator for a purpose. It follows from the seed, client and round."""
        if purpose not in self._streams:
            self._streams[purpose] = stream(
                self.own_seed or self.settings.seed, purpose, self.client, self.round
            )
        return self._streams[purpose]


@contextmanager
def stacked(turns: Sequence[Turn]) -> Iterator[None]:
    """Let turns that share one model know of each other. For longer, the cycle would keep them alive."""
    for turn in turns:
        turn.stack, turn.device = turns, turns[0].device
    try:
        yield
    finally:
        for turn in turns:
            turn.stack = ()


class Step(NamedTuple):
    """One forward pass. `losses` holds each example's cross-entropy."""

    batch: Batch
    logits: Tensor
    losses: Tensor


class TrainingHooks:
    """The client's side of a method. It is built anew for each turn, before training starts."""

    _group_margins: Tensor | None = None
    """Groups by labels: what to subtract from an example's logits in the cross-entropy."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn

    def transform_batch(self, batch: Batch) -> Batch:
        """Return the batch to train on."""
        return batch

    def training_logits(self, batch: Batch) -> Tensor | None:
        """Return the logits to train on in place of the model's own, or None."""
        return None

    def example_weights(self, batch: Batch) -> Tensor | None:
        """Return a factor of 0 or more on each example's loss, or None. The parts' factors multiply."""
        return None

    def loss_term(self, step: Step) -> Tensor | None:
        """Return a scalar to add to the mean cross-entropy, or None."""
        return None

    def correct_gradients(self) -> None:
        """Change the parameters' `.grad` in place, after clipping and before the step."""

    def reply(self) -> Payload:
        """Return what the server should get beside the trained model. Called after training."""
        return {}
