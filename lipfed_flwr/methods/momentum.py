"""`server-momentum`, around any server rule."""

from typing import Any

import numpy as np
from flwr.common import Parameters, ndarrays_to_parameters

from lipfed_flwr.core.types import Weights
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.wrapper import Strategy, StrategyWrapper


class ServerMomentum(StrategyWrapper):
    """Nesterov's: clients start from y[t] = w[t] + momentum (w[t] - w[t-1]), with the rule's model w.

    If their training, w[t] - y[t-1], went against that step, the model has overshot, and the step is
    left out (O'Donoghue and Candes 2015). Without that a table's risks would swing to the end.
    The model that is scored and kept is w. Buffers take no momentum: it could make a variance negative.
    """

    def __init__(self, strategy: Strategy, setup: Setup, momentum: float) -> None:
        super().__init__(strategy)
        self.momentum, self.setup = momentum, setup
        self.model = self.start = setup.initial_model

    def sent(self, model: Parameters) -> Parameters:
        self.model = self.start = self.setup.named(model)
        if not (self.momentum and self.state):
            return model
        self.start = self.model | {
            name: np.asarray(self.model[name] + self.momentum * self.state[f"step/{name}"])
            for name in self.setup.trainable
        }
        return ndarrays_to_parameters(list(self.start.values()))

    def aggregated(self, model: Parameters, results: list[Any]) -> Parameters:
        self.state = self.next_state(self.setup.named(model))
        return model

    def next_state(self, new: Weights) -> Weights:
        steps = {name: new[name] - self.model[name] for name in self.setup.trainable}
        # BLAS would split the sum by its thread count, which differs between launchers.
        overlap = sum(((new[n] - self.start[n]) * s).sum(dtype=float) for n, s in steps.items())
        if overlap < 0:
            return {}
        return {f"step/{n}": np.asarray(step, self.model[n].dtype) for n, step in steps.items()}
