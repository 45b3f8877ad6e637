"""A generous estimate of the device memory that one client's training takes."""

import torch
from torch import Tensor, nn

from lipfed_flwr.training.evaluation import EVALUATION_BATCH_SIZE

_COPIES_OF_THE_MODEL = 6  # weights, gradients and momentum, and as much again for a method's own


def training_bytes(model: nn.Module, features: Tensor, batch_size: int) -> int:
    """Return 6 x the model + 2 x all that a batch saves for the backward pass, or a scoring batch."""
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    saved = [features.nbytes]

    def count(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weights:
            saved.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(features)
    activations = max(2 * batch_size * sum(saved), 4 * EVALUATION_BATCH_SIZE * max(saved))
    state = sum(tensor.nbytes for tensor in model.state_dict().values())
    return _COPIES_OF_THE_MODEL * state + activations // len(features)
