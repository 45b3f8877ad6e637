"""A client's copies of the run's model, and its device. An exact method's need no PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lipfed_flwr.client.failures import without_data
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Arrays
from lipfed_flwr.methods.exact.sums import ENTRIES
from lipfed_flwr.storage.checksummed_file import DamagedError, read_checksummed
from lipfed_flwr.training.linear import Linear
from lipfed_flwr.training.weights import set_weights

if TYPE_CHECKING:
    import torch
    from torch import nn

    from lipfed_flwr.training.pretrained.frozen import Backbone


@dataclass
class Models:
    settings: Settings
    task: Task
    device: torch.device | None
    """None for an exact method."""
    backbone_file: Path

    @cached_property
    def described_device(self) -> tuple[str, str]:
        """Return its name, and why it trains more slowly than this machine could."""
        if not self.device:
            return "cpu", ""
        from lipfed_flwr.training.device import describe_device, why_slower

        slower_because = why_slower(self.device, self.settings, self.settings.model)
        return describe_device(self.device), slower_because

    def with_weights(self, arrays: Arrays) -> nn.Module:
        """Return a new one each time, so that nothing a client leaves in it can reach another."""
        if not self.device:
            return cast("nn.Module", Linear(dict(zip(ENTRIES, arrays, strict=True))))
        if self.backbone:
            from lipfed_flwr.training.pretrained.frozen import HeadOnly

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
        if not (self.settings.freeze_backbone and self.device):
            return None
        from lipfed_flwr.training.pretrained.frozen import Backbone

        try:
            weights, _ = read_checksummed(self.backbone_file)
        except DamagedError as error:
            raise RefusalError(f"{error} Resume the run, which sends it again.") from None
        return Backbone(weights, self.settings, self.task.input_shape, self.device)

    @cached_property
    def _make(self) -> Callable[[], nn.Module]:
        from lipfed_flwr.training.models import model_maker

        assert self.device
        return model_maker(self.settings, self.task, self.device)


def prepared_device(settings: Settings) -> torch.device:
    """Set PyTorch up for the run, and return the device."""
    from lipfed_flwr.training.device import choose_device, make_repeatable
    from lipfed_flwr.training.kernels.fused import use_kernels

    device = choose_device(settings.device)
    make_repeatable(settings.threads, device)
    use_kernels(settings.cpu_kernels)
    return device
