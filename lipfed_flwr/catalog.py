"""The built-in data sets, models and methods, by name.

Code is named by import strings, so settings can be checked without importing PyTorch.
"""

import importlib
import re
from dataclasses import dataclass, field
from typing import Any

from lipfed_flwr.errors import InputError, suggestion


@dataclass(frozen=True)
class Dataset:
    """How to open a data set, and the values that unset settings take with it."""

    opener: str
    defaults: dict[str, Any] = field(default_factory=dict)


# The paper's Tables 2 and 3.
_PAPER_IMAGES = {"num_clients": 10, "local_epochs": 5, "learning_rate": 0.01, "momentum": 0.9}
_PAPER_DIGITS = _PAPER_IMAGES | {"rounds": 65, "batch_size": 256, "noise_std": "0.4,0.5,0.7,1,1.5"}

DATASETS = {
    "sample": Dataset(
        "lipfed_flwr.data.sample:open_sample",
        _PAPER_DIGITS
        | {"model": "lenet", "weight_decay": 1e-4}
        | {"rounds": 12, "local_epochs": 2, "batch_size": 64, "learning_rate": 0.05},
    ),
    "mnist": Dataset(
        "lipfed_flwr.data.mnist:open_mnist",
        _PAPER_DIGITS | {"model": "lenet", "weight_decay": 1e-4},
    ),
    "fashion-mnist": Dataset(
        "lipfed_flwr.data.mnist:open_fashion_mnist",
        _PAPER_DIGITS | {"model": "vgg", "weight_decay": 5e-4},
    ),
}

MODELS = {
    name: f"lipfed_flwr.training.models:{name}"
    for name in ("lenet", "vgg", "resnet18", "logistic", "mlp")
}

METHODS = {
    "fedavg": "lipfed_flwr.strategies.fedavg:FedAvg",
    "lipfed": "lipfed_flwr.methods.lipfed:LipFedMethod",
    "afl": "baselines.afl:AFL",
    "term": "baselines.term:TERM",
    "gifair": "baselines.gifair:GIFAIR",
    "fedntd": "baselines.fedntd:FedNTD",
    "scaffold": "baselines.scaffold:Scaffold",
    "fedprox": "baselines.fedprox:FedProx",
    "qfedavg": "baselines.qfedavg:QFedAvg",
    "fedfv": "baselines.fedfv:FedFV",
    "fedminmax": "baselines.fedminmax:FedMinMax",
}

BARRIER_PRESETS: dict[str, dict[str, Any]] = {
    "tuned": {
        "tolerance": 0.01,
        "lipfed_risk": "cross-entropy",
        "lipfed_reduction": "mean",
        "lipfed_max_slope": 1.0,
        "lipfed_warmup_rounds": 3,
    },
    "paper": {
        "tolerance": 0.01,
        "lipfed_risk": "cross-entropy",
        "lipfed_reduction": "sum",
        "lipfed_max_slope": 0.0,
        "lipfed_warmup_rounds": 0,
    },
}

_IMPORT_STRING = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


def import_string(name: str, built_in: dict[str, str], what: str) -> str:
    """Return `package.module:Name` for a built-in name or for the user's own."""
    if name in built_in:
        return built_in[name]
    if _IMPORT_STRING.fullmatch(name):
        return name
    raise InputError(
        f"Unknown {what} '{name}'. {suggestion(name, built_in)} "
        f"A {what} of your own is written package.module:Name, without '.py'."
    )


def import_object(reference: str) -> Any:
    """Import what `package.module:Name` names."""
    module_name, _, attribute = reference.partition(":")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # a user's module can raise anything while it loads
        raise InputError(
            f"Cannot import '{module_name}' for {reference}: {type(error).__name__}: {error}. "
            "The module must load without errors, and be installed or lie in the working folder."
        ) from error
    if not hasattr(module, attribute):
        public = [name for name in vars(module) if not name.startswith("_")]
        raise InputError(
            f"{module.__file__ or module_name} has no '{attribute}'. "
            f"{suggestion(attribute, public)}"
        )
    return getattr(module, attribute)
