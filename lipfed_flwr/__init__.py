"""Subgroup fairness across the sites of a federation, on Flower.

The names in `__all__` are the public interface, and `docs/python.md` describes them. Each is
imported on first use, so that the command line starts without PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lipfed_flwr.errors import InputError, RunError
from lipfed_flwr.version import __version__

if TYPE_CHECKING:
    from lipfed_flwr.data.examples import Batch
    from lipfed_flwr.methods.method import Method
    from lipfed_flwr.results.run import Run
    from lipfed_flwr.results.sweep import Sweep, load
    from lipfed_flwr.settings import Settings
    from lipfed_flwr.simulation import dry_run, run
    from lipfed_flwr.strategies.fedavg import FedAvg, Setup, Update
    from lipfed_flwr.strategies.lipfed import LipFed
    from lipfed_flwr.strategies.lipfed_client import LipFedBarrier
    from lipfed_flwr.sweeps import compare
    from lipfed_flwr.task import Task
    from lipfed_flwr.training.hooks import Payload, Step, Turn
    from lipfed_flwr.training.weights import Weights

__all__ = [
    "Batch",
    "FedAvg",
    "InputError",
    "LipFed",
    "LipFedBarrier",
    "Method",
    "Payload",
    "Run",
    "RunError",
    "Settings",
    "Setup",
    "Step",
    "Sweep",
    "Task",
    "Turn",
    "Update",
    "Weights",
    "__version__",
    "compare",
    "dry_run",
    "load",
    "run",
]

_HOMES = {
    "Batch": "data.examples",
    "FedAvg": "strategies.fedavg",
    "LipFed": "strategies.lipfed",
    "LipFedBarrier": "strategies.lipfed_client",
    "Method": "methods.method",
    "Payload": "training.hooks",
    "Run": "results.run",
    "Settings": "settings",
    "Setup": "strategies.fedavg",
    "Step": "training.hooks",
    "Sweep": "results.sweep",
    "Task": "task",
    "Turn": "training.hooks",
    "Update": "strategies.fedavg",
    "Weights": "training.weights",
    "compare": "sweeps",
    "dry_run": "simulation",
    "load": "results.sweep",
    "run": "simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
