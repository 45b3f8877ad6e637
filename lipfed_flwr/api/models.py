"""A run's models: in PyTorch or, for an exact method, in NumPy."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from lipfed_flwr.api.serving import Served, Serving
from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.examples import aligned_tensor
from lipfed_flwr.data.layouts import positive_index
from lipfed_flwr.storage.run_folder import reading
from lipfed_flwr.storage.site_models import SiteModelFile
from lipfed_flwr.training.linear import Linear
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
        positive = positive_index(task.labels, settings.positive)
        super().__init__(settings, task, positive, shared, files or {}, at_nodes, site, usual_site)

    def load(self, stored: Path) -> Served:
        own = SiteModelFile.read(stored).model
        base = self.shared[0] if self.shared else _untrained(self.settings, self.task)
        with reading(stored):
            return with_weights(base, own.weights), own

    def logits(self, model: Any, features: NDArray[np.float32]) -> NDArray[Any]:
        if isinstance(model, Linear):
            return model(features)
        import torch

        with torch.no_grad():
            return np.asarray(model(aligned_tensor(features)).double().numpy())


def stored_linear(file: Path) -> Linear:
    with reading(file):
        return Linear(load_file(file))


def _untrained(settings: Settings, task: Task) -> Any:
    if is_exact(settings.method):
        return Linear({})
    from lipfed_flwr.training.models import build_model

    return build_model(settings, task).eval()
