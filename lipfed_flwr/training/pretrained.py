"""`model = timm:NAME` and `hf:NAME`: a backbone that makes features, and a new last layer on them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from lipfed_flwr.config.catalog import HF, TIMM
from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.core.errors import InputError, suggestion
from lipfed_flwr.core.extras import require_extra
from lipfed_flwr.core.hub import WEIGHTS, hub_file
from lipfed_flwr.core.types import Weights
from lipfed_flwr.data.text.tokens import CONFIG, PADDING, encoder_file, most_tokens
from lipfed_flwr.training.weights import get_weights

# Given here, so that no config.json can ask for a kernel from the hub.
_PLAIN: dict[str, Any] = {"attn_implementation": "eager", "dtype": torch.float32}


class Pretrained(nn.Module):
    """Building one downloads no weights. A frozen one stays in eval mode."""

    backbone: Any

    def add_head(self, width: int, num_classes: int, is_frozen: bool) -> None:
        self.is_frozen = is_frozen
        self.requires_grad_(not is_frozen).train()
        self.head = nn.Linear(width, num_classes)
        # A random head would send large, meaningless gradients into the pretrained layers.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.is_frozen)

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(inputs))
        return logits

    def features(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def loaded_backbone(self, settings: TrainingSettings) -> Weights:
        """Return the backbone's state dict, from `weights-file` or else the model's own place."""
        model = settings.model
        file = settings.weights_file or (
            encoder_file(model, WEIGHTS) if model.startswith(HF) else _from_hub(model)
        )
        try:
            return self._filled(load_file(file), model)
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"Cannot read the weights in {file} ({error}). Set weights-file to a safetensors "
                "file. A .pt, .pth or .bin file is a pickle, which is never loaded."
            ) from None
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{file} does not hold the weights of {model}. Check model and weights-file."
            ) from error

    def _filled(self, stored: dict[str, Tensor], model: str) -> Weights:
        """Have the backbone's own library load them. It would leave a missing layer at random."""
        raise NotImplementedError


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
        self.backbone = _timm_backbone(model).to(memory_format=torch.channels_last)  # for speed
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

    def _filled(self, stored: dict[str, Tensor], model: str) -> Weights:
        if not stored:  # timm would turn to the hub
            raise KeyError("The file is empty.")
        loaded = _timm_backbone(
            model, pretrained=True, pretrained_cfg_overlay={"state_dict": stored}
        )
        pairs = zip(loaded.parameters(), self.backbone.parameters(), strict=True)
        if any(new.ndim > 1 and new.std() > 0 and torch.equal(new, old) for new, old in pairs):
            raise KeyError("A layer is missing.")
        return get_weights(loaded)


def _timm_config(model: str) -> Any:
    require_extra("timm", "A timm model")
    import timm  # slow to import

    name = model.removeprefix(TIMM)
    with suppress(RuntimeError):  # for an unknown tag
        return timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    known = (TIMM + each for each in timm.list_pretrained())
    raise InputError(f"timm has no model '{name}'. {suggestion(model, known, most_listed=3)}")


def _timm_backbone(model: str, **options: Any) -> Any:
    _timm_config(model)
    import timm

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return timm.create_model(model.removeprefix(TIMM), num_classes=0, **options)


def _from_hub(model: str) -> Path:
    """timm's own download would fall back on a pickle."""
    if not (repository := _timm_config(model).hf_hub_id):
        raise InputError(f"The hub has no weights for {model}. Set weights-file.")
    return hub_file(repository, WEIGHTS, "set weights-file to it")


class TextNetwork(Pretrained):
    """Its features are the mean over a text's tokens, standardised so that one rate suits any encoder."""

    def __init__(self, settings: TrainingSettings, num_classes: int) -> None:
        super().__init__()
        config = _encoder_config(settings.model)
        from transformers import AutoModel

        encoder = AutoModel.from_config(config, trust_remote_code=False, **_PLAIN)
        self.backbone = _without_pooler(encoder)
        self._most_tokens = most_tokens(config.to_dict())
        self.add_head(config.hidden_size, num_classes, settings.freeze_backbone)

    def features(self, inputs: Tensor) -> Tensor:
        is_token = inputs[:, : self._most_tokens] > PADDING
        length = max(int(is_token.sum(dim=1).max()), 1)
        ids, mask = inputs[:, :length].long().clamp(min=0), is_token[:, :length]
        tokens = self.backbone(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        mean = (tokens * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)
        return layer_norm(mean, mean.shape[1:], eps=1e-9)

    def _filled(self, stored: dict[str, Tensor], model: str) -> Weights:
        from transformers.utils import logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        loaded, report = type(self.backbone).from_pretrained(
            None, config=self.backbone.config, state_dict=stored, output_loading_info=True, **_PLAIN
        )
        weights = get_weights(_without_pooler(loaded))
        if missing := weights.keys() & report["missing_keys"]:
            raise KeyError(min(missing))
        return weights


def _encoder_config(model: str) -> Any:
    file = encoder_file(model, CONFIG)
    from transformers import CONFIG_MAPPING  # slow to import

    try:
        given = dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot read {file} ({error}). Fetch it again.") from None
    if given.get("model_type") not in CONFIG_MAPPING or given.get("quantization_config"):
        raise InputError(
            f"{model} needs code of its own, which is never loaded. Take a model such as "
            "hf:sentence-transformers/all-MiniLM-L6-v2."
        )
    config = CONFIG_MAPPING[given["model_type"]].from_dict(given)
    if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise InputError(f"{model} is no text encoder. Take one such as BERT, RoBERTa or MiniLM.")
    return config


def _without_pooler(encoder: Any) -> Any:
    """Its output is not used, and many files lack its weights."""
    if hasattr(encoder, "pooler"):
        encoder.pooler = None
    return encoder
