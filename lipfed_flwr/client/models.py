"""A client's copies of the run's model, and its device. An exact method's need no PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lipfed_flwr.client.failures import without_data
from lipfed_flwr.config.options import is_built_in
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Arrays, Weights
from lipfed_flwr.methods.composition import trains_on_features
from lipfed_flwr.methods.exact.sums import ENTRIES
from lipfed_flwr.storage.checksummed_file import DamagedError, read_checksummed
from lipfed_flwr.training.linear import Linear
from lipfed_flwr.training.weights import set_weights

if TYPE_CHECKING:
    import torch
    from torch import nn

    from lipfed_flwr.training.frozen import ModelMaker
    from lipfed_flwr.training.pretrained.frozen import Backbone


@dataclass
class Models:
    settings: Settings
    task: Task
    device: torch.device | None
    """None for an exact method."""
    first_model_file: Path
    """It has the values of what is frozen."""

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
            from lipfed_flwr.training.pretrained.frozen import head_with

            return head_with(*arrays).to(self.device)
        with without_data():
            model = self._make()
        try:
            set_weights(model, arrays)
        except ValueError:
            raise RefusalError(
                f"its model has other layers than the server's, or {self.first_model_file} is "
                "missing. Use the same code everywhere, and resume the run."
            ) from None
        return model

    def task_of(self, model: nn.Module) -> Task:
        """Return the task as methods see it, in which a frozen backbone's features are the input."""
        if not self.backbone:
            return self.task
        from lipfed_flwr.training.pretrained.frozen import task_of_head

        return task_of_head(self.task, model)

    def check_still_frozen(self, model: nn.Module) -> None:
        if not self.backbone:
            self._make.check_still_frozen(model)

    def store_first_model(self, content: bytes) -> None:
        self.first_model_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.first_model_file, content, durable=True)

    @cached_property
    def frozen(self) -> Weights:
        """The entries of the state dict that no request brings."""
        if not (self.first_model_file.exists() or self.settings.freeze_backbone):
            return {}
        try:
            weights, facts = read_checksummed(self.first_model_file)
        except DamagedError as error:
            raise RefusalError(f"{error} Resume the run, which sends it again.") from None
        return {name: weights[name] for name in facts.get("frozen", ())}

    @cached_property
    def backbone(self) -> Backbone | None:
        if not (self.device and trains_on_features(self.settings)):
            return None
        from lipfed_flwr.training.pretrained.frozen import Backbone

        return Backbone(self.frozen, self.settings, self.task, self.device)

    @cached_property
    def _make(self) -> ModelMaker:
        from lipfed_flwr.training.frozen import ModelMaker
        from lipfed_flwr.training.models import build_model

        build, device = partial(build_model, self.settings, self.task), self.device
        # A user's method may change its copy of the model in place.
        shares = is_built_in(self.settings.method)
        return ModelMaker(lambda: build().to(device), self.frozen, shares)


def prepared_device(settings: Settings) -> torch.device:
    """Set PyTorch up for the run, and return the device."""
    from lipfed_flwr.training.device import choose_device, make_repeatable
    from lipfed_flwr.training.kernels.fused import use_kernels

    device = choose_device(settings.device)
    make_repeatable(settings.threads, device)
    use_kernels(settings.cpu_kernels)
    return device
