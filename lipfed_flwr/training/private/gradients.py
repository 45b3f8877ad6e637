"""Three ways to each example's gradient, from the fastest to the most general, and their clipped sum.

Each returns a `Gradient` for every trainable parameter, in the model's order.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, group_norm
from torch.nn.grad import conv2d_weight

from lipfed_flwr.data.examples import Batch
from lipfed_flwr.training.weights import trainable_parameters

_LARGEST_NORM = 1e12  # beyond it, an example's factor would be rounded coarsely
_UNDERFLOW = 1e-15  # the squares of one factor can vanish in float32, while the product is large


class Gradient(NamedTuple):
    """Example i's gradient is `rows[i]` or, for a linear layer, its outer product with `inputs[i]`."""

    rows: Tensor
    inputs: Tensor | None = None

    def norms(self) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(self.rows, dim=1)
        if self.inputs is not None:
            norms = (norms + _UNDERFLOW) * (
                torch.linalg.vector_norm(self.inputs, dim=1) + _UNDERFLOW
            )
        return norms

    def sum(self, factors: Tensor) -> Tensor:
        if self.inputs is None:
            return factors @ self.rows
        return ((self.rows.T * factors) @ self.inputs).flatten()

    def of(self, kept: Tensor) -> "Gradient":
        return Gradient(self.rows[kept], None if self.inputs is None else self.inputs[kept])


def clipped_sum(gradients: Sequence[Gradient], weights: Tensor, clip: float) -> Tensor:
    """Return the sum of w[i] g[i] / max(clip, |g[i]|), as one vector.

    A gradient that is not finite is left out: an error would tell of its record.
    """
    norms = torch.linalg.vector_norm(torch.stack([each.norms() for each in gradients]), dim=0)
    factors, kept = weights / norms.clamp(min=clip), norms < _LARGEST_NORM
    if not kept.all():
        gradients, factors = [each.of(kept) for each in gradients], factors[kept]
    return torch.cat([each.sum(factors) for each in gradients])


def by_layers(layers: Iterable[Any], batch: Batch, margins: Tensor | None) -> list[Gradient]:
    """One backward pass through one of our own models, to the outputs of its layers."""
    values, passed = batch.features, []
    for layer in layers:
        inputs, values = values.detach(), layer(values)
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.GroupNorm):
            passed.append((layer, inputs, values))
    # The last of them gives the logits, in which the cross-entropy's slope is softmax - label.
    chances = (values.detach() if margins is None else values.detach() - margins).softmax(dim=1)
    slopes, found = [chances.scatter_(1, batch.labels[:, None], -1, reduce="add")], []
    if hidden := [outputs for _, _, outputs in passed[:-1]]:
        slopes[:0] = torch.autograd.grad(values, hidden, slopes)
    for (layer, inputs, _), slope in zip(passed, slopes, strict=True):
        found.append(_of_weight(layer, inputs, slope))
        if layer.bias is not None:
            found.append(Gradient(slope if slope.ndim == 2 else slope.sum((2, 3))))
    return found


def _of_weight(layer: Any, inputs: Tensor, slope: Tensor) -> Gradient:
    if isinstance(layer, nn.Linear):
        return Gradient(slope, inputs)
    if isinstance(layer, nn.GroupNorm):
        return Gradient((group_norm(inputs, layer.num_groups, eps=layer.eps) * slope).sum((2, 3)))
    # As one image, in which each example's channels are a group with filters of its own.
    size, (filters, *shape) = len(inputs), layer.weight.shape
    images, slopes = (each.contiguous().flatten(0, 1)[None] for each in (inputs, slope))
    each = conv2d_weight(images, (size * filters, *shape), slopes, 1, layer.padding, groups=size)
    return Gradient(each.reshape(size, -1))


def by_vmap(model: nn.Module, batch: Batch, margins: Tensor | None) -> list[Gradient]:
    """The model sees one example at a time, so it cannot mix them, and PyTorch stacks the work."""

    def loss(parameters: Any, features: Tensor, label: Tensor, margin: Tensor) -> Tensor:
        logits = torch.func.functional_call(model, parameters, features[None])
        return cross_entropy(logits - margin, label[None])

    parameters = {n: p.detach().contiguous() for n, p in trainable_parameters(model).items()}
    margins = torch.zeros_like(batch.labels) if margins is None else margins
    for_all = torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0), randomness="different")
    found = for_all(parameters, batch.features, batch.labels, margins)
    return [Gradient(each.reshape(len(margins), -1)) for each in found.values()]


def one_by_one(parameters: list[Tensor], losses: Iterable[Tensor]) -> list[Gradient]:
    """A backward pass for each example's own loss, which suits any model and any loss."""
    found = [torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in losses]
    return [Gradient(torch.stack([g.flatten() for g in each])) for each in zip(*found, strict=True)]
