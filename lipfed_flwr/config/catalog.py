"""The built-in data sets, models and methods, by name.

Code is named by import strings, so that this module can be read without importing PyTorch.
"""

import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Dataset:
    """How to open a data set, and which settings go with it."""

    opener: str
    defaults: dict[str, Any]
    takes: set[str]
    """The data settings that have an effect. Any other is refused."""
    needs: tuple[str, ...] = ()
    is_function: bool = False
    authors: dict[str, Any] = field(default_factory=dict)
    """The defaults that differ under `profile = authors`."""

    @property
    def is_public(self) -> bool:
        return "data" not in self.needs and not self.is_function

    def defaults_with(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the defaults, of which some follow the given profile, model and optimiser."""
        defaults: dict[str, Any] = {
            name: False for name, value in self.authors.items() if value is True
        }
        defaults |= self.defaults | (self.authors if given.get("profile") == "authors" else {})
        defaults |= _EXACT_FIT if is_exact(given.get("method")) else {}
        model = str(given.get("model", defaults["model"]))
        if model.startswith(TIMM) and "image_size" in defaults and not self.is_public:
            defaults["image_size"] = 224
        is_frozen = _is_on(given.get("freeze_backbone"))
        if given.get("text_column"):
            defaults |= _TEXT
            if model.startswith(HF):
                defaults |= _HEAD if is_frozen else _ENCODER
            defaults |= {"local_steps": None} if "local_epochs" in given else {}
        if (optimizer := given.get("optimizer", defaults.get("optimizer"))) in ("adam", "adamw"):
            is_linear = model == "logistic" or is_frozen
            rate = 0.01 if is_linear else 1e-4 if is_pretrained(model) else 1e-3
            defaults |= {"learning_rate": rate, "momentum": 0.9}
        return defaults | ({"weight_decay": 0.01} if optimizer == "adamw" else {})


class _Datasets(dict[str, Dataset]):
    def __missing__(self, name: str) -> Dataset:
        """Any `package.module:function` has the same entry."""
        return FUNCTION if ":" in name else self["sample"]  # validation reports a misspelt name


def _is_on(switch: Any) -> bool:
    """Read a switch that has not been checked yet, as pydantic will."""
    return str(switch).lower() in ("true", "1", "t", "yes", "y", "on")


def _training(model: str, rounds: int, batch_size: int, **others: Any) -> dict[str, Any]:
    """For the paper's data sets, the values are those of its Tables 2 and 3."""
    return _USUAL | {"model": model, "rounds": rounds, "batch_size": batch_size} | others


_USUAL: dict[str, Any] = {"local_epochs": 5, "local_steps": 0, "hide_below": 0}
_USUAL |= {"learning_rate": 0.01, "momentum": 0.9, "weight_decay": 5e-4, "schedule": "constant"}
_USUAL |= {"site_weights": "size", "server_momentum": 0.0}
_SHIFTS = {"noise_std", "noise_clip", "noise_fresh", "blur_std", "contrast", "resolution"}
_PARTITION = {"partition", "dirichlet_alpha", "divide_test"}
_DEALT = _SHIFTS | _PARTITION | {"dirichlet_test", "split_seed", "profile", "hold_out_sites"}
_DRAWN = {"test_fraction", "split_seed", "folds", "fold", "hold_out_sites"}
_OWN = _SHIFTS | _PARTITION | _DRAWN
_TABLE = {"data", "label", "label_threshold", "client_column", "columns", "drop_columns", "sheet"}
_TABLE |= {"categorical", "missing_values", "decimal", "date_order", "group_by", "schema_file"}
_TABLE |= {"encoding", "id_column", "split_column", "test_after"}
IMAGE_LIST = _TABLE - {"data", "drop_columns", "categorical"}
"""The settings that apply to images and clips only with `path-column`."""
_DIGITS: dict[str, Any] = {"num_clients": 10, "noise_std": "0.4,0.5,0.7,1.0,1.5"}
_FACES: dict[str, Any] = {"num_clients": 10, "image_size": 48}
_AUTHORS = {"site_weights": "equal"}
_AUTHORS_NOISE = _AUTHORS | {"noise_clip": True, "noise_fresh": True}
_RECIPE: dict[str, Any] = {"local_steps": None, "server_momentum": 0.8, "schedule": "falling"}
"""For users' own data. `docs/training.md` gives the reasons."""
_EXACT_FIT: dict[str, Any] = {"model": "logistic", "rounds": 100, "evaluate_every": 100}
_EXACT_FIT |= {"site_weights": "size", "server_momentum": 0.0, "schedule": "constant"}
FEWEST_PEOPLE = 10
"""The usual `hide-below` where rows are people's records."""
_OF_PEOPLE = _RECIPE | {"hide_below": FEWEST_PEOPLE}
_TEXT: dict[str, Any] = {"local_steps": 32, "batch_size": 64, "learning_rate": 0.25}
_TEXT |= {"site_weights": "equal"}
"""By passes over the rows, a small corpus would learn too little, and a large one its noise."""
_HEAD: dict[str, Any] = {"learning_rate": 0.0005}
_ENCODER: dict[str, Any] = {"optimizer": "adamw", "rounds": 5}
_ENCODER |= {"batch_size": 16, "learning_rate": 0.001, "server_momentum": 0.0}

_ACS = Dataset(
    "lipfed_flwr.data.datasets.acs:open_acs",
    _training("logistic", 10, 128, learning_rate=0.001, momentum=0, weight_decay=0)
    | {"states": "DE,HI,ID,ME,MT,NE,NH,NM,RI,WV"},
    _DRAWN | {"states", "group_by", "schema_file", "profile"},
    authors=_AUTHORS | {"model": "authors-acs"},
)
_BUILT_IN = {
    "sample": Dataset(
        "lipfed_flwr.data.datasets.sample:open_sample",
        _training(
            "lenet", 10, 64, local_epochs=2, learning_rate=0.05, weight_decay=1e-4, **_DIGITS
        ),
        _DEALT,
        authors=_AUTHORS_NOISE | {"model": "authors-mnist"},
    ),
    "mnist": Dataset(
        "lipfed_flwr.data.datasets.mnist:open_mnist",
        _training("lenet", 65, 256, weight_decay=1e-4, **_DIGITS),
        _DEALT,
        authors=_AUTHORS_NOISE | {"model": "authors-mnist"},
    ),
    "fashion-mnist": Dataset(
        "lipfed_flwr.data.datasets.mnist:open_fashion_mnist",
        _training("vgg", 65, 256, **_DIGITS),
        _DEALT,
        authors=_AUTHORS_NOISE | {"model": "authors-fashion-mnist"},
    ),
    "fer2013": Dataset(
        "lipfed_flwr.data.datasets.fer2013:open_fer2013",
        _training("resnet18", 30, 128, noise_std="0.0,0.09,0.18,0.27,0.36", **_FACES),
        _DEALT | {"data", "image_size"},
        authors=_AUTHORS_NOISE | {"model": "authors-fer2013"},
    ),
    "utkface": Dataset(
        "lipfed_flwr.data.datasets.utkface:open_utkface",
        _training("resnet18", 75, 64, noise_std="0.0,0.1,0.3,0.5,0.7", **_FACES),
        _DEALT | {"data", "image_size", "group_by", "test_fraction"},
        authors=_AUTHORS_NOISE | {"model": "authors-utkface", "image_size": 32},
    ),
    "acs-income": _ACS,
    "acs-employment": _ACS,
    "table": Dataset(
        "lipfed_flwr.data.tables.user_table:open_table",
        _training("logistic", 15, 128, local_epochs=1, learning_rate=0.05, weight_decay=1e-4)
        | _OF_PEOPLE,
        _TABLE | _DRAWN | _PARTITION | {"noise_std", "noise_fresh", "text_column"},
        needs=("data", "label"),
    ),
    "images": Dataset(
        "lipfed_flwr.data.images.user_images:UserImages",
        _training("vgg", 20, 32, local_epochs=2, image_size=48, site_weights="equal") | _OF_PEOPLE,
        _OWN | IMAGE_LIST | {"data", "path_column", "image_size", "pixel_range"},
        needs=("data",),
    ),
    "audio": Dataset(
        "lipfed_flwr.data.images.user_images:UserImages",
        _training("vgg", 20, 32, local_epochs=2, site_weights="equal") | _OF_PEOPLE,
        _PARTITION | _DRAWN | IMAGE_LIST | {"data", "path_column"},
        needs=("data",),
    ),
}
DATASETS = _Datasets(_BUILT_IN)
FUNCTION = Dataset(
    "lipfed_flwr.data.datasets.function:FunctionData",
    _training("mlp", 20, 32, local_epochs=2) | _RECIPE,
    _OWN | {"group_by", "id_column"},
    is_function=True,
)

OWN_DATA = ("table", "images", "audio")

TIMM, HF = "timm:", "hf:"
"""How the name of a pretrained model starts."""
_NETWORKS = ("lenet", "vgg", "resnet18", "logistic", "mlp")
_OF_THE_AUTHORS = ("mnist", "fashion-mnist", "fer2013", "utkface", "acs")
MODELS = {
    name: f"lipfed_flwr.training.networks:{name.replace('-', '_')}"
    for name in (*_NETWORKS, *(f"authors-{data}" for data in _OF_THE_AUTHORS))
}

TABLE_MODELS = ("logistic", "mlp", "authors-acs")
"""These fit any table, so a dry run need not try them."""

METHODS = {
    "fedavg": "lipfed_flwr.methods.fedavg:FedAvg",
    "lipfed": "lipfed_flwr.methods.lipfed.method:LipFed",
    "levelup": "baselines.levelup.method:LevelUp",
    "adapt": "lipfed_flwr.methods.adapt.method:Adapt",
    "regression": "lipfed_flwr.methods.exact.method:Regression",
    "mixed": "lipfed_flwr.methods.exact.method:Mixed",
    "afl": "baselines.afl:AFL",
    "term": "baselines.term:TERM",
    "gifair": "baselines.gifair:GIFAIR",
    "fedntd": "baselines.fedntd:FedNTD",
    "scaffold": "baselines.scaffold:Scaffold",
    "fedprox": "baselines.fedprox:FedProx",
    "qfedavg": "baselines.qfedavg:QFedAvg",
    "fedfv": "baselines.fedfv:FedFV",
    "fairfed": "baselines.fairfed:FairFed",
    "fedminmax": "baselines.fedminmax:FedMinMax",
    "fjord": "baselines.fjord:FjORD",
    "fcfl": "baselines.fcfl:FCFL",
    "drfa": "baselines.drfa:DRFA",
    "fedmgda": "baselines.fedmgda:FedMGDA",
    "mwr": "baselines.mwr:MWR",
    "fedavgm": "baselines.fedavgm:FedAvgM",
    "fedbn": "baselines.fedbn:FedBN",
    "ditto": "baselines.ditto:Ditto",
    "local": "baselines.references:Local",
    "pooled": "baselines.references:Pooled",
}
EXACT = {"regression", "mixed"}
"""These fit by exchanging sums, and import no PyTorch."""
RULE = (
    "Use `mixed+adapt` for tables, and `adapt` for images, text or speech. Both give each site a "
    "model of its own, so use `lipfed` where all sites must share one."
)
DEMONSTRATION = (
    "lipfed compare --model logistic --rounds 60 --noise-std 0 --contrast 1,1,1,1,1,1,1,1,1,0.1 "
    "--seeds 0,1,2,3,4"
)


def is_pretrained(model: str) -> bool:
    return model.startswith((TIMM, HF))


def is_exact(method: object) -> bool:
    return bool(EXACT & set(str(method).split("+")))


DECLARATIONS = {
    name: re.sub(r"^(baselines|lipfed_flwr\.methods)\..*:", r"\1.declarations:", code)
    for name, code in METHODS.items()
} | {"lipfed": "lipfed_flwr.methods.lipfed.options:LipFed"}
"""Each method's options and checks: a class of the same name, which needs no PyTorch."""
