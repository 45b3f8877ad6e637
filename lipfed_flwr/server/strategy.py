"""What a Strategy and its wrappers remember between rounds, for checkpoints."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from flwr.server.strategy import Strategy
from numpy.typing import NDArray

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.methods.fedavg import FedAvg
from lipfed_flwr.methods.wrapper import StrategyWrapper

State = dict[str, NDArray[Any]]


def _layers(strategy: Strategy) -> Iterator[Any]:
    yield strategy
    if isinstance(strategy, StrategyWrapper):
        yield from _layers(strategy.strategy)


def is_restorable(strategy: Strategy) -> bool:
    """Flower's own Strategy classes keep their state anywhere, so theirs cannot be saved."""
    return all(isinstance(layer, FedAvg | StrategyWrapper) for layer in _layers(strategy))


def states_of(strategy: Strategy) -> list[State]:
    if not is_restorable(strategy):
        return []
    states = [{n: np.asarray(v) for n, v in layer.state.items()} for layer in _layers(strategy)]
    for name in (n for state in states for n, v in state.items() if v.dtype.kind not in "biuf"):
        raise RunError(f"the server rule's state['{name}'] must be an array of numbers.")
    return states


def restore_states(strategy: Strategy, states: list[State]) -> None:
    for layer, state in zip(_layers(strategy), states, strict=True):
        layer.state = layer.state | state  # a later release may have added keys
