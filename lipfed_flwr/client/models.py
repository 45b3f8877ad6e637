"""A client's copies of the run's model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from lipfed_flwr.client.failures import without_data
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Arrays
from lipfed_flwr.storage.checksummed_file import DamagedError, read_checksummed
from lipfed_flwr.training.models import model_maker
from lipfed_flwr.training.pretrained.frozen import Backbone, HeadOnly
from lipfed_flwr.training.weights import set_weights


@dataclass
class Models:
    settings: Settings
    task: Task
    device: torch.device
    backbone_file: Path

    def with_weights(self, arrays: Arrays) -> nn.Module:
        """Return a new one each time, so that nothing a client leaves in it can reach another."""
        if self.backbone:
            return HeadOnly(self.backbone, *arrays).to(self.device)
        with without_data():
            model = self._make()
        set_weights(model, arrays)
        return model

    def store_backbone(self, content: bytes) -> None:
        self.backbone_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.backbone_file, content, durable=True)

    @cached_property
    def backbone(self) -> Backbone | None:
        if not self.settings.freeze_backbone:
            return None
        try:
            weights, _ = read_checksummed(self.backbone_file)
        except DamagedError as error:
            raise RefusalError(f"{error} Resume the run, which sends it again.") from None
        return Backbone(weights, self.settings, self.task.input_shape, self.device)

    @cached_property
    def _make(self) -> Callable[[], nn.Module]:
        return model_maker(self.settings, self.task, self.device)
