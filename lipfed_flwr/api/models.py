"""A run's models in PyTorch."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lipfed_flwr.api.serving import Served, Serving
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.layouts import positive_index
from lipfed_flwr.data.loading import refuse_new_inputs
from lipfed_flwr.storage.run_folder import reading
from lipfed_flwr.storage.site_models import SiteModelFile
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.weights import with_weights


class Models(Serving):
    settings: Settings

    def __init__(
        self,
        settings: Settings,
        task: Task,
        shared: Served | None,
        files: Mapping[str, Path] | None = None,
        at_nodes: Iterable[str] = (),
        site: str | None = None,
        usual_site: str = "",
    ) -> None:
        refuse_new_inputs(settings.dataset)
        positive = positive_index(task.labels, settings.positive)
        super().__init__(settings, task, positive, shared, files or {}, at_nodes, site, usual_site)

    def load(self, stored: Path) -> Served:
        own = SiteModelFile.read(stored).model
        base = self.shared[0] if self.shared else build_model(self.settings, self.task)
        with reading(stored):
            return with_weights(base, own.weights).eval(), own

    @torch.no_grad()
    def logits(self, model: nn.Module, features: NDArray[np.float32]) -> NDArray[Any]:
        return np.asarray(model(torch.tensor(features)).double().numpy())
