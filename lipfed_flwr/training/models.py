"""Building the model that a run names, and fitting it to the data and to the training loop."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import import_object, import_string
from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.core.task import NGRAMS, Input, Task
from lipfed_flwr.training.evaluation import in_mode
from lipfed_flwr.training.pretrained import TextNetwork, TimmNetwork

_RESHAPING = ("Cat", "View", "Reshape", "Squeeze", "Unsqueeze")


def build_model(settings: TrainingSettings, task: Task) -> nn.Module:
    """Return the untrained model. It depends on the seed, and on no other random state."""
    with torch.random.fork_rng(devices=[]):
        if settings.model.startswith(catalog.HF):
            return TextNetwork(settings, len(task.labels))
        if settings.model.startswith(catalog.TIMM):
            return TimmNetwork(settings, task.input_shape, len(task.labels))
        factory = import_object(import_string(settings.model, catalog.MODELS, "model"))
        torch.default_generator.manual_seed(derive_seed(settings.seed, "model"))
        model: nn.Module = factory(task.shape_for_model, len(task.labels))
        if not isinstance(model, nn.Module):  # the caller's trial says so
            return model
        if settings.model not in catalog.MODELS:
            _make_usable(model, task)
    if task.text == NGRAMS and settings.model in ("logistic", "mlp"):
        first: Any = model.get_submodule("1")  # after a Flatten
        first.__class__ = SparseLinear
        first.weight.data = first.weight.data.T.contiguous().T  # a feature's weights lie together
    elif task.text == NGRAMS:
        model.register_forward_pre_hook(_as_dense)
    return model


@torch.no_grad()
def _make_usable(model: nn.Module, task: Task) -> None:
    """Fit a user's model, without changing the names of its weights."""
    takes_hooks, features = not isinstance(model, torch.jit.ScriptModule), trial_features(task, 2)
    if takes_hooks and task.inputs:
        by_keywords = task.is_dict and _takes_keywords(model, task.inputs)
        as_given = partial(_as_given, task.inputs, by_keywords)
        model.register_forward_pre_hook(as_given, with_kwargs=True)
    if any(map(is_lazy, chain(model.parameters(), model.buffers()))):
        with in_mode(model, training=False):
            model(features)

    # Averaging would turn an attention mask's -inf into NaN, so such a buffer is not sent.
    if infinite := [name for name, buffer in model.named_buffers() if buffer.isinf().any()]:
        used = deepcopy(model).train()
        used(features)
        for name in infinite:
            if torch.equal(buffer := model.get_buffer(name), used.get_buffer(name)):
                owner, _, own_name = name.rpartition(".")
                model.get_submodule(owner).register_buffer(own_name, buffer, persistent=False)

    if takes_hooks:
        model.register_forward_hook(partial(_as_logits, len(task.labels)), with_kwargs=True)


def trial_features(task: Task, rows: int) -> Tensor:
    """Made-up features. A 1 is a token of any vocabulary, and a mask that hides nothing."""
    return torch.full((rows, *task.input_shape), float(bool(task.inputs)))


def _takes_keywords(model: nn.Module, inputs: list[Input]) -> bool:
    with suppress(TypeError):
        return bool(inspect.signature(model.forward).bind(**{str(each.key): 0 for each in inputs}))
    return False


def _as_given(inputs: list[Input], by_keywords: bool, _: nn.Module, args: Any, named: Any) -> Any:
    """Features are float32 on their way here. Give the model what the dataset function gave."""
    if len(args) != 1 or named:
        return None
    [given] = args
    if isinstance(given, Tensor) and inputs[0].key is None:
        given = given.to(getattr(torch, inputs[0].type))
    elif isinstance(given, Tensor):
        parts = given.split([math.prod(each.shape) for each in inputs], dim=1)
        given = {
            key: part.reshape(-1, *shape).to(getattr(torch, type)).contiguous()
            for (key, shape, type), part in zip(inputs, parts, strict=True)
        }
    return ((), dict(given)) if by_keywords else ((given,), {})


def _as_logits(num_classes: int, _: nn.Module, args: Any, named: Any, output: Any) -> Any:
    """Undo a squeeze, and turn one logit z for two labels into (0, z), whose softmax is sigmoid(z)."""
    output = getattr(output, "logits", output)  # as Hugging Face's models give them
    if isinstance(output, Tensor) and output.ndim < 2:
        given = args[0] if args else named
        first = next(iter(given.values())) if isinstance(given, Mapping) else given
        output = output.reshape(len(first), -1)
    if isinstance(output, Tensor) and num_classes == 2 and output.shape[1:] == (1,):
        return torch.cat([torch.zeros_like(output), output], dim=1)
    return output


def are_probabilities(output: Tensor) -> bool:
    """Tell whether a model's output has been through a softmax or a sigmoid already."""
    step: Any = output.grad_fn
    while step and step.name().startswith(_RESHAPING):
        step = step.next_functions[-1][0]
    add_up = bool((output >= 0).all()) and torch.allclose(output.sum(dim=1).float(), torch.ones(1))
    return add_up or bool(step and step.name().startswith("Sigmoid"))


class SparseLinear(nn.Linear):
    """An `nn.Linear` for a text's sparse n-grams. On a CPU, SciPy is several times as fast."""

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


def _as_dense(model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to_dense()
