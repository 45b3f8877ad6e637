"""FjORD, ordered dropout (Horvath, Laskaridis, Almeida, Leontiadis, Venieris and Lane 2021).

Unlike in the paper, every client is scored at full width, and the model travels whole. A user's
model must declare its layers in the order of use, flatten channel by channel, and not concatenate
layers.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from lipfed_flwr import (
    Batch,
    FedAvg,
    InputError,
    Method,
    Payload,
    Settings,
    Setup,
    Step,
    Task,
    Turn,
    Update,
    Weights,
)

from . import declarations

Shapes = dict[str, list[int]]
CAP, KEPT = "fjord.cap", "fjord.kept."


def widths_of(narrowest: float) -> list[float]:
    return sorted(set(np.linspace(narrowest, 1, 5).round(9).tolist()), reverse=True)


def narrowed(model: nn.Module, width: float) -> Shapes:
    """Return the shapes that change when each hidden layer keeps its first ceil(width x n) units.

    Layers count in the order in which the model declares them. Units are kept in multiples of
    GroupNorm's number of groups. BatchNorm's running statistics get the length 0: they belong to
    the whole model, and in training a narrower one needs none.
    """
    kinds = nn.Linear, _ConvNd, _BatchNorm, nn.GroupNorm
    layers = {name: each for name, each in model.named_modules() if isinstance(each, kinds)}
    dense = [each for each in layers.values() if isinstance(each, nn.Linear | _ConvNd)]
    multiple = math.lcm(*(getattr(each, "num_groups", 1) for each in layers.values()))

    def kept(units: int) -> int:
        return min(units, multiple * max(1, math.ceil(units * width / multiple - 1e-9)))

    shapes: Shapes = {}
    before = None
    for prefix, layer in layers.items() if width < 1 and len(dense) > 1 else ():
        is_hidden = layer is not dense[-1] if layer in dense else before not in (None, dense[-1])
        for name, value in layer.state_dict(prefix=f"{prefix}.").items():
            shape = list(value.shape)
            if is_hidden and shape:
                shape[0] = kept(shape[0])
            if len(shape) > 1 and before is not None:
                # Flattening gives each of a convolution's channels a run of inputs.
                is_flattened = isinstance(layer, nn.Linear) and isinstance(before, _ConvNd)
                units = len(before.weight) if is_flattened else shape[1]
                shape[1] = shape[1] // units * kept(units)
            if before is not None and name.endswith((".running_mean", ".running_var")):
                shape = [0]
            if shape != list(value.shape):
                shapes[name] = shape
        before = layer if isinstance(layer, nn.Linear | _ConvNd) else before
    return shapes


def submodel_logits(model: nn.Module, shapes: Shapes, features: Tensor) -> Tensor:
    whole: dict[str, Tensor] = dict(model.named_buffers(remove_duplicate=False))
    whole |= model.named_parameters(remove_duplicate=False)
    slices = {n: whole[n][tuple(map(slice, s))] if all(s) else None for n, s in shapes.items()}
    logits: Tensor = functional_call(model, slices, features)  # type: ignore[arg-type]
    return logits


class FjORDRule(FedAvg):
    """Each entry becomes the mean, by size, over the clients whose cap covers it, or else it stays.

    The caps are dealt out evenly, the widest first, in an order that follows from the seed alone.
    """

    def instruct(self, client: int) -> Payload:
        order = np.random.default_rng([*b"fjord", self.settings.seed]).permutation(len(self.shares))
        widths = widths_of(self.options.narrowest)
        return {CAP: widths[order[client] % len(widths)]}

    def aggregate(self, updates: list[Update]) -> Weights:
        model = super().aggregate(updates)
        for name, current in self.model.items():
            if any(KEPT + name in update.reply for update in updates):
                total, sizes = np.zeros(current.shape), np.zeros(current.shape)
                for update in updates:
                    # Weight decay has also moved the entries beyond the cap.
                    covered = tuple(map(slice, update.reply.get(KEPT + name, ())))
                    total[covered] += update.size * update.weights[name][covered].astype(float)
                    sizes[covered] += update.size
                model[name] = np.where(sizes > 0, total / sizes.clip(min=1), current)
                model[name] = model[name].astype(current.dtype)
        return model


class FjORD(declarations.FjORD, Method):
    """Each step trains the submodel of a random width p up to the client's cap P. With `distil`:

        loss = CE(width P, y) + CE(width p, softmax of width P, held fixed)

    The model that is scored and kept is the whole one.
    """

    server_rule = FjORDRule
    replies_under_privacy = True  # shapes, which follow from the cap

    @classmethod
    def check_model(
        cls, model: nn.Module, settings: Settings, task: Task, warn: Callable[[str], None]
    ) -> None:
        if not narrowed(model, 0.01):
            warn(f"The model '{settings.model}' trains no hidden layer, so FjORD is FedAvg here.")
        features = torch.zeros(2, *task.input_shape)
        for width in widths_of(settings.fjord_narrowest):
            try:
                submodel_logits(model.train(), narrowed(model, width), features).view(
                    2, len(task.labels)
                )
            except Exception as error:  # a user's model can raise anything
                raise InputError(
                    f"fjord cannot narrow the model '{settings.model}' to the width {width:g}: "
                    f"{str(error).rstrip('.')}. It narrows Linear, plain convolutions, BatchNorm and "
                    "GroupNorm, in the order of their declaration. Take a model such as mlp or lenet."
                ) from error

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup) -> None:
        for key in (key for key in reply if key.startswith(KEPT)):
            kept, whole = np.asarray(reply[key]), setup.initial_model[key.removeprefix(KEPT)].shape
            is_shape = kept.shape == (len(whole),) and kept.dtype.kind == "i"
            if not (is_shape and ((kept >= 0) & (kept <= whole)).all()):
                raise ValueError(f"'{key}' is not a part of its parameter")

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        allowed = [w for w in widths_of(self.options.narrowest) if w <= turn.received[CAP]]
        self._shapes = [narrowed(turn.model, width) for width in allowed]
        self._student: Tensor | None = None

    def transform_batch(self, batch: Batch) -> Batch:
        # Once a step: a private one asks for the logits of each example.
        self._drawn = self._shapes[self.turn.random("fjord").integers(len(self._shapes))]
        return batch

    def training_logits(self, batch: Batch) -> Tensor:
        model, widest, drawn = self.turn.model, self._shapes[0], self._drawn
        logits, self._student = submodel_logits(model, drawn, batch.features), None
        if not self.options.distil or drawn == widest:
            return logits
        self._student = logits
        return submodel_logits(model, widest, batch.features)

    def loss_term(self, step: Step) -> Tensor | None:
        if self._student is None:
            return None
        return cross_entropy(self._student.to(step.logits), step.logits.detach().softmax(dim=1))

    def reply(self) -> Payload:
        sent, widest = self.turn.model.state_dict(), self._shapes[0]  # nothing frozen is sent
        return {KEPT + name: np.array(shape) for name, shape in widest.items() if name in sent}
