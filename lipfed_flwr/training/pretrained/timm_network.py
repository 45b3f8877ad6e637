"""A network from timm, with its own normalisation and a new last layer."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lipfed_flwr.config.catalog import TIMM
from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.core.errors import InputError, suggestion
from lipfed_flwr.core.hub import WEIGHTS, hub_file
from lipfed_flwr.core.types import Weights
from lipfed_flwr.training.pretrained.network import Pretrained, read_weights, unfit_weights
from lipfed_flwr.training.weights import get_weights


class TimmNetwork(Pretrained):
    """logits = head(backbone((pixels - mean) / std)), for grey or RGB pixels from 0 to 1.

    Its state dict holds all that it needs.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, settings: TrainingSettings, input_shape: tuple[int, ...], num_classes: int
    ) -> None:
        super().__init__()
        model = settings.model
        if len(input_shape) != 3 or input_shape[0] not in (1, 3):
            raise InputError(
                f"The model '{model}' needs grey or RGB images. For a table or text take logistic."
            )
        self.backbone = _backbone(model).to(memory_format=torch.channels_last)  # which is faster
        config = self.backbone.pretrained_cfg
        for name in ("mean", "std"):  # these broadcast a grey image to three channels
            self.register_buffer(name, torch.tensor(config[name]).float().view(-1, 1, 1))
        sides = tuple(config["input_size"][1:])
        self._sides = sides if config["fixed_input_size"] and sides != input_shape[1:] else None
        self.add_head(self.backbone.head_hidden_size, num_classes, settings.freeze_backbone)

    def features(self, inputs: Tensor) -> Tensor:
        if self._sides:  # most transformers take one size only
            inputs = interpolate(inputs, self._sides, mode="bilinear")
        features: Tensor = self.backbone((inputs - self.mean) / self.std)
        return features

    def loaded_backbone(self, settings: TrainingSettings) -> Weights:
        file = Path(settings.weights_file or _from_hub(settings.model))
        unfit = unfit_weights(file, settings.model)
        if not (stored := read_weights(file)):  # timm would turn to the hub
            raise unfit
        try:
            loaded = _backbone(
                settings.model, pretrained=True, pretrained_cfg_overlay={"state_dict": stored}
            )
        except (KeyError, RuntimeError, ValueError) as error:
            raise unfit from error
        # timm leaves a layer that the file lacks at its random start, without an error.
        pairs = zip(loaded.parameters(), self.backbone.parameters(), strict=True)
        if any(new.ndim > 1 and new.std() > 0 and torch.equal(new, old) for new, old in pairs):
            raise unfit
        return get_weights(loaded)


def require_timm() -> None:
    if find_spec("timm") is None:
        raise InputError(
            "timm is not installed, and this model needs it. In a checkout, run: pip install '.[timm]'"
        )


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


def _from_hub(model: str) -> Path:
    """timm's own download would fall back on a pickle."""
    if not (repository := _config(model).hf_hub_id):
        raise InputError(f"The hub has no weights for {model}. Set weights-file.")
    return hub_file(repository, WEIGHTS, "set weights-file to it")
