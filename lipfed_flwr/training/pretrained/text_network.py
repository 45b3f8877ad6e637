"""`model = hf:NAME`: a text encoder of transformers' own making, with a new last layer."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.hub import WEIGHTS
from lipfed_flwr.core.types import Weights
from lipfed_flwr.data.text.tokens import CONFIG, PADDING, encoder_file, most_tokens
from lipfed_flwr.training.pretrained.network import Pretrained, read_weights, unfit_weights
from lipfed_flwr.training.weights import get_weights

# Given here, so that no config.json can ask for a kernel from the hub.
_PLAIN: dict[str, Any] = {"attn_implementation": "eager", "dtype": torch.float32}


class TextNetwork(Pretrained):
    """Its features are the mean over a text's tokens, standardised so that one rate suits any encoder."""

    def __init__(self, settings: TrainingSettings, num_classes: int) -> None:
        super().__init__()
        config = _config(settings.model)
        from transformers import AutoModel

        with torch.random.fork_rng(devices=[]):
            self.backbone = _without_pooler(
                AutoModel.from_config(config, trust_remote_code=False, **_PLAIN)
            )
        self._most_tokens = most_tokens(config.to_dict())
        self.add_head(config.hidden_size, num_classes, settings.freeze_backbone)

    def features(self, inputs: Tensor) -> Tensor:
        is_token = inputs[:, : self._most_tokens] > PADDING
        length = max(int(is_token.sum(dim=1).max()), 1)
        ids, mask = inputs[:, :length].long().clamp(min=0), is_token[:, :length]
        tokens = self.backbone(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        mean = (tokens * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)
        return layer_norm(mean, mean.shape[1:], eps=1e-9)

    def loaded_backbone(self, settings: TrainingSettings) -> Weights:
        from transformers.utils import logging

        file = Path(settings.weights_file or encoder_file(settings.model, WEIGHTS))
        stored, config = read_weights(file), self.backbone.config
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            loaded, report = type(self.backbone).from_pretrained(
                None, config=config, state_dict=stored, output_loading_info=True, **_PLAIN
            )
        except (KeyError, RuntimeError, ValueError) as error:
            raise unfit_weights(file, settings.model) from error
        weights = get_weights(_without_pooler(loaded))
        if weights.keys() & report["missing_keys"]:  # which it would leave at random
            raise unfit_weights(file, settings.model)
        return weights


def _config(model: str) -> Any:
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
