"""The part of a model that does not train. A client gets it once, and its models share it."""

import io
import pickle
from collections.abc import Callable, Collection
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.types import Weights
from lipfed_flwr.training.weights import trainable_parameters, update_weights


@torch.no_grad()
def frozen_names(spare: nn.Module, features: Tensor) -> list[str]:
    """Return the state dict's keys of frozen parameters, and of buffers in layers kept in eval mode.

    Left out are those that a forward pass changes, such as a moving average of other weights.
    """
    resting = (layer for layer in spare.train().modules() if not layer.training)
    frozen = {id(buffer) for layer in resting for buffer in layer.buffers(recurse=False)}
    frozen |= {id(each) for each in spare.parameters() if not each.requires_grad}
    state = spare.state_dict(keep_vars=True)
    if not (before := {name: each.clone() for name, each in state.items() if id(each) in frozen}):
        return []
    for parameter in trainable_parameters(spare).values():
        parameter.add_(0.01)
    spare(features)
    after = spare.state_dict()
    return [name for name in before if torch.equal(before[name], after[name])]


class _Shared(nn.Parameter):
    def __deepcopy__(self, memo: Any) -> Self:
        return self


class ModelMaker:
    """Makes the model as clients and methods see it: its state dict lacks the `frozen` entries.

    With `shares`, all of these models and their copies hold the same frozen parameters.
    """

    def __init__(self, build: Callable[[], nn.Module], frozen: Weights, shares: bool) -> None:
        self._build, self._shares, self._first = build, shares, build()
        update_weights(self._first, frozen)
        state = self._first.state_dict(keep_vars=True)
        self._frozen: dict[str, Tensor] = {name: state[name] for name in frozen}
        self._hide_frozen(self._first)
        self._versions = [each._version for each in self._frozen.values()]
        self._can_be_copied = False
        # A copy would share a closure, and what that refers to. Pickle refuses one.
        with suppress(Exception):
            _WithoutTensors(io.BytesIO()).dump(deepcopy(self._first))
            self._can_be_copied = True

    def __call__(self) -> nn.Module:
        if self._can_be_copied:
            return deepcopy(self._first)
        state = (model := self._build()).state_dict(keep_vars=True)
        for name, value in self._frozen.items():
            state[name].data = value.data if self._shares else value.data.clone()
        self._hide_frozen(model)
        return model

    def check_still_frozen(self, model: nn.Module) -> None:
        """A change would reach neither the server nor the next round."""
        if not self._frozen:
            return
        own: dict[str, Tensor] = dict(model.named_buffers(remove_duplicate=False))
        own |= model.named_parameters(remove_duplicate=False)
        for (name, value), version in zip(self._frozen.items(), self._versions, strict=True):
            is_same = own[name].is_set_to(value) or torch.equal(own[name], value)
            if not is_same or value._version != version:
                raise RunError(
                    f"training changed {name}, which is frozen and so is not sent. Let the model's "
                    "function return it with requires_grad on, and freeze it in the method."
                )

    def _hide_frozen(self, model: nn.Module) -> None:
        if not self._frozen:
            return
        for name, parameter in model.named_parameters():
            if name in self._frozen:
                parameter.requires_grad_(False)
                if self._shares and type(parameter) is nn.Parameter:
                    parameter.__class__ = _Shared
        names = frozenset(self._frozen)
        model.register_state_dict_post_hook(partial(_leave_out, names))
        model.register_load_state_dict_post_hook(partial(_do_not_miss, names))


class _WithoutTensors(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return 0 if isinstance(value, Tensor) else None


def _leave_out(names: Collection[str], _: nn.Module, state: Any, prefix: str, facts: Any) -> None:
    for name in names:
        del state[prefix + name]


def _do_not_miss(names: Collection[str], _: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if name not in names]
