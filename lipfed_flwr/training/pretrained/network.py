"""What all pretrained models share: a backbone that makes features, and a new last layer on them."""

from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.types import Weights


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
        raise NotImplementedError


def read_weights(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the weights in {file} ({error}). Set weights-file to a safetensors file. "
            "A .pt, .pth or .bin file is a pickle, which is never loaded."
        ) from None


def unfit_weights(file: Path, model: str) -> InputError:
    return InputError(f"{file} does not hold the weights of {model}. Check model and weights-file.")
