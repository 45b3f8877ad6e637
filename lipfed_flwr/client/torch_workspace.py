"""What a client process needs for a PyTorch model: its device, its tensors and its frozen part."""

from functools import cached_property, partial
from pathlib import Path

from torch import nn

from lipfed_flwr.client.failures import without_data
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client.workspace import Rows, Side, Source, Workspace
from lipfed_flwr.config import catalog
from lipfed_flwr.config.options import is_built_in
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.extras import require_extra
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Arrays
from lipfed_flwr.data.examples import Examples, FederatedData
from lipfed_flwr.methods.composition import trains_on_features
from lipfed_flwr.training.backbone import Backbone, head_with, task_of_head
from lipfed_flwr.training.device import choose_device, describe_device, make_repeatable, why_slower
from lipfed_flwr.training.frozen import ModelMaker
from lipfed_flwr.training.kernels.fused import use_kernels
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.prepared import PreparedData
from lipfed_flwr.training.weights import set_weights


class TorchWorkspace(Workspace):
    """Under a frozen backbone the examples are its features, and the model is the last layer."""

    def __init__(
        self, node: NodeConfig | None, run: RunDescription, opened: FederatedData | None
    ) -> None:
        super().__init__(node, run, opened)
        settings = self.settings
        if settings.model.startswith(catalog.TIMM):
            require_extra("timm", "A timm model")
        self._device = device = choose_device(settings.device)
        make_repeatable(settings.threads, device)
        use_kernels(settings.cpu_kernels)
        self._has_backbone = trains_on_features(settings)
        self._features: dict[tuple[int, Side], Examples] = {}

    def _kept(self, source: Source, shared: Path | None) -> Rows:
        return PreparedData(source, self.task, self._device, shared).examples

    def examples(self, client: int, side: Side) -> Examples:
        if not self._has_backbone:
            return super().examples(client, side)
        if (client, side) not in self._features:
            self._features[client, side] = self._backbone.encoded(super().examples(client, side))
        return self._features[client, side]

    @cached_property
    def described_device(self) -> tuple[str, str]:
        slower_because = why_slower(self._device, self.settings, self.settings.model)
        return describe_device(self._device), slower_because

    def model(self, arrays: Arrays) -> nn.Module:
        if self._has_backbone:
            return head_with(*arrays).to(self._device)
        with without_data():
            model = self._make_model()
        try:
            set_weights(model, arrays)
        except ValueError:
            raise RefusalError(
                f"its model has other layers than the server's, or {self._first_model_file} is "
                "missing. Use the same code everywhere, and resume the run."
            ) from None
        return model

    def check_still_frozen(self, model: nn.Module) -> None:
        if not self._has_backbone:
            self._make_model.check_still_frozen(model)

    def _task_of(self, model: nn.Module) -> Task:
        return task_of_head(self.task, model) if self._has_backbone else self.task

    @cached_property
    def _backbone(self) -> Backbone:
        return Backbone(self.frozen, self.settings, self.task, self._device)

    @cached_property
    def _make_model(self) -> ModelMaker:
        build, device = partial(build_model, self.settings, self.task), self._device
        # A user's method may change its copy of the model in place.
        shares = is_built_in(self.settings.method)
        return ModelMaker(lambda: build().to(device), self.frozen, shares)
