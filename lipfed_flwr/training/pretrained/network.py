"""A network from timm, with its own normalisation and a new last layer."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import interpolate

from lipfed_flwr.config.catalog import TIMM
from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.core.errors import InputError, suggestion
from lipfed_flwr.core.types import Weights
from lipfed_flwr.training.weights import get_weights

_HUB_FILE = "model.safetensors"


class TimmNetwork(nn.Module):
    """logits = head(backbone((pixels - mean) / std)), for grey or RGB pixels from 0 to 1.

    Building one downloads nothing, and its state dict holds all that it needs.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: str, input_shape: tuple[int, ...], num_classes: int) -> None:
        super().__init__()
        if len(input_shape) != 3 or input_shape[0] not in (1, 3):
            raise InputError(
                f"The model '{model}' needs grey or RGB images. For a table take logistic or mlp."
            )
        self.backbone = _backbone(model).to(memory_format=torch.channels_last)  # which is faster
        config = self.backbone.pretrained_cfg
        for name in ("mean", "std"):  # these broadcast a grey image to three channels
            self.register_buffer(name, torch.tensor(config[name]).float().view(-1, 1, 1))
        sides = tuple(config["input_size"][1:])
        self._sides = sides if config["fixed_input_size"] and sides != input_shape[1:] else None
        self.head = nn.Linear(self.backbone.head_hidden_size, num_classes)
        # A random head would send large, meaningless gradients into the pretrained layers.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def features(self, pixels: Tensor) -> Tensor:
        if self._sides:  # most transformers take one size only
            pixels = interpolate(pixels, self._sides, mode="bilinear")
        features: Tensor = self.backbone((pixels - self.mean) / self.std)
        return features

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(pixels))
        return logits


def require_timm() -> None:
    if find_spec("timm") is None:
        raise InputError(
            "timm is not installed, and this model needs it. In a checkout, run: pip install '.[timm]'"
        )


def pretrained_weights(settings: TrainingSettings) -> Weights:
    """Return the `backbone.*` entries of the state dict, from `weights-file` or else the hub."""
    file = Path(settings.weights_file or _from_hub(settings.model))
    try:
        stored = load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the weights in {file} ({error}). Set weights-file to a safetensors file. "
            "A .pt, .pth or .bin file is a pickle, which is never loaded."
        ) from None
    unfit = InputError(
        f"{file} does not hold the weights of {settings.model}. Check model and weights-file."
    )
    if not stored:  # timm would turn to the hub
        raise unfit
    try:
        loaded = _backbone(
            settings.model, pretrained=True, pretrained_cfg_overlay={"state_dict": stored}
        )
    except (KeyError, RuntimeError, ValueError) as error:
        raise unfit from error
    # timm leaves a layer that the file lacks at its random start, without an error.
    pairs = zip(loaded.parameters(), _backbone(settings.model).parameters(), strict=True)
    if any(new.ndim > 1 and new.std() > 0 and torch.equal(new, old) for new, old in pairs):
        raise unfit
    return {f"backbone.{name}": array for name, array in get_weights(loaded).items()}


def _config(model: str) -> Any:
    require_timm()
    import timm  # slow to import

    name = model.removeprefix(TIMM)
    with suppress(RuntimeError):  # for an unknown tag
        return timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    known = (TIMM + each for each in timm.list_pretrained())
    raise InputError(f"timm has no model '{name}'. {suggestion(model, known, most_listed=3)}")


def _backbone(model: str, **options: Any) -> Any:
    _config(model)
    import timm

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return timm.create_model(model.removeprefix(TIMM), num_classes=0, **options)


def _from_hub(model: str) -> str:
    """timm's own download would fall back on a pickle, and go online for a file that it has."""
    repository = _config(model).hf_hub_id
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if not repository:
        raise InputError(f"The hub has no weights for {model}. Set weights-file.")
    if isinstance(cached := try_to_load_from_cache(repository, _HUB_FILE), str):
        return cached
    try:
        return hf_hub_download(repository, _HUB_FILE)
    except Exception as error:  # the hub's client has errors of many kinds
        raise InputError(
            f"Cannot download the weights of {model} ({type(error).__name__}). Fetch {_HUB_FILE} of "
            f"{repository} from the Hugging Face hub on another machine, and set weights-file to it."
        ) from error
