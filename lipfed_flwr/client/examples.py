"""The examples that a client trains, validates and scores on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from lipfed_flwr.client.models import Models
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.data.views import Joined, Subset
from lipfed_flwr.methods.composition import load_parts
from lipfed_flwr.methods.method import Method

if TYPE_CHECKING:
    from lipfed_flwr.training.prepared import PreparedData


@dataclass
class PlainData:
    """Stands for `PreparedData` where no tensors are wanted. It keeps the rows as they were read."""

    open_source: Callable[[], FederatedData]
    task: Task
    _kept: dict[tuple[int, Split], Examples] = field(default_factory=dict)

    @cached_property
    def source(self) -> FederatedData:
        return self.open_source()

    def examples(self, client: int, split: Split) -> Examples:
        if (client, split) not in self._kept:
            self._kept[client, split] = self.source.examples(self.task, client, split)
        return self._kept[client, split]


@dataclass
class SiteExamples:
    data: PreparedData | PlainData
    with_validation: PreparedData | PlainData
    """With `patience`, the training and validation rows are those of `evaluate-on = validation`."""
    models: Models
    _encoded: dict[tuple[int, str], Examples] = field(default_factory=dict)

    def of(self, client: int, split: Literal["train", "validation", "evaluate"]) -> Examples:
        data = self.data if split == "evaluate" else self.with_validation
        side: Split = "train" if split == "train" else "evaluate"
        if not (backbone := self.models.backbone):
            return data.examples(client, side)
        if (client, split) not in self._encoded:
            self._encoded[client, split] = backbone.encoded(data.examples(client, side))
        return self._encoded[client, split]

    def pooled(self) -> Examples:
        return Joined([self.of(client, "train") for client in range(len(self.models.task.clients))])

    @cached_property
    def _parts_that_hold_out(self) -> list[type[Method]]:
        parts = load_parts(self.models.settings.method)
        return [part for part in parts if part._overrides("held_out_rows")]

    def for_training(self, client: int) -> tuple[Examples, Examples | None]:
        """Return the examples to train on, and those that the method's parts hold out."""
        examples, settings = self.of(client, "train"), self.models.settings
        if not self._parts_that_hold_out:
            return examples, None
        is_held = np.zeros(len(examples), dtype=bool)
        for part in self._parts_that_hold_out:
            rows = part.held_out_rows(examples, settings, stream(settings.seed, "held out", client))
            is_held[np.asarray(rows, dtype=np.int64)] = True
        if not is_held.any():
            return examples, None
        if is_held.all():
            raise RefusalError("the method holds out all its training examples.")
        return Subset(examples, np.flatnonzero(~is_held)), Subset(examples, np.flatnonzero(is_held))
