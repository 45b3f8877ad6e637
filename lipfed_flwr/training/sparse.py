"""Models on a sparse batch, as a text's n-grams make it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class SparseLinear(nn.Linear):
    """It gives what `nn.Linear` gives. On a CPU, SciPy does that several times as fast."""

    def forward(self, features: Tensor) -> Tensor:
        if not (features.is_sparse and features.is_cpu):
            return super().forward(features)
        outputs: Tensor = _Product.apply(self.weight, features.coalesce())
        return outputs + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, features: Tensor) -> Tensor:
        from scipy.sparse import csr_array

        rows, columns = features.indices().numpy()
        starts = rows.searchsorted(np.arange(len(features) + 1))
        context.features = csr_array((features.values().numpy(), columns, starts), features.shape)
        return torch.from_numpy(context.features @ weight.detach().numpy().T)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(context.features.T @ slopes[0].numpy()).T, None


def take_sparse_features(model: Any, is_ours: bool) -> None:
    """Our dense models have their first layer after a `Flatten`. Any other gets a dense batch."""
    if is_ours:
        layer = model[1]
        layer.__class__ = SparseLinear
        layer.weight.data = layer.weight.data.T.contiguous().T  # a feature's weights lie together
    else:
        model.register_forward_pre_hook(_as_dense)


def _as_dense(model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to_dense()
