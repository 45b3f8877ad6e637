"""Momentum around any server rule: that of `server-momentum`, and FedAvgM's (Hsu et al. 2019)."""

from typing import Any

import numpy as np
from flwr.common import (
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods import declarations
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.method import Method
from lipfed_flwr.methods.wrapper import StrategyWrapper


class ServerMomentum(StrategyWrapper):
    """Clients start from y[t] = w[t] + momentum (y[t-1] - y[t-2]), where w is the rule's model.

    The model that is scored and kept is w, since y overshoots. Buffers take no momentum: it could
    make a variance negative. `state` holds the last y and the step to it.
    """

    def __init__(self, strategy: Strategy, setup: Setup, momentum: float) -> None:
        super().__init__(strategy)
        self.momentum = momentum
        self._setup = setup
        self._model = self._start = setup.initial_model

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        arrays = parameters_to_ndarrays(parameters)
        self._model = dict(zip(self._setup.initial_model, arrays, strict=True))
        self._start = start = dict(self._model)
        if self.momentum and self.state:
            for name in self._setup.trainable:
                start[name] = np.asarray(start[name] + self.momentum * self.state[f"step/{name}"])
            parameters = ndarrays_to_parameters(list(start.values()))
        return super().configure_fit(server_round, parameters, client_manager)

    def collect(self, round: int, replies: dict[str, Payload]) -> dict[str, Scalar]:
        for name in self._setup.trainable:
            start = self._start[name]
            self.state[f"step/{name}"] = start - self.state.get(f"start/{name}", start)
            self.state[f"start/{name}"] = start
        return {}


class RestartingMomentum(ServerMomentum):
    """Nesterov's: clients start from y[t] = w[t] + momentum (w[t] - w[t-1]).

    If their training, w[t] - y[t-1], went against that step, the model has overshot, and the step is
    left out (O'Donoghue and Candes 2015). Without that a table's risks would swing to the end.
    """

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        parameters, logged = self.strategy.aggregate_fit(server_round, results, failures)
        if parameters is not None:
            new = dict(zip(self._model, parameters_to_ndarrays(parameters), strict=True))
            steps = {name: new[name] - self._model[name] for name in self._setup.trainable}
            # BLAS would split the sum by its thread count, which differs between launchers.
            overlap = sum(
                ((new[n] - self._start[n]) * s).sum(dtype=float) for n, s in steps.items()
            )
            kept = steps.items() if overlap >= 0 else ()
            self.state = {f"step/{n}": np.asarray(s, self._model[n].dtype) for n, s in kept}
        return parameters, logged


class FedAvgM(declarations.FedAvgM, Method):
    needs_only_sums = True

    @classmethod
    def wrap(cls, strategy: Strategy, setup: Setup) -> Strategy:
        return ServerMomentum(strategy, setup, setup.settings.fedavgm_momentum)
