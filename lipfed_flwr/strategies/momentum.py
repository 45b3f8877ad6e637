"""Server momentum (Hsu, Qi and Brown 2019), around any server rule."""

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

from lipfed_flwr.strategies.fedavg import Setup
from lipfed_flwr.strategies.wrapper import StrategyWrapper


class ServerMomentum(StrategyWrapper):
    """w[t+1] = the rule's model + momentum (w[t] - w[t-1]), over the trainable parameters.

    `state` holds the last step. Buffers take no momentum: it could make a variance negative.
    """

    def __init__(self, strategy: Strategy, setup: Setup, momentum: float) -> None:
        super().__init__(strategy)
        self.momentum = momentum
        self._setup = setup

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self._current = self._named(parameters)
        return super().configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        parameters, logged = super().aggregate_fit(server_round, results, failures)
        if parameters is None:
            return None, logged
        model = self._named(parameters)
        for name in self._setup.trainable:
            if self.momentum and name in self.state:
                model[name] = np.asarray(model[name] + self.momentum * self.state[name])
            self.state[name] = model[name] - self._current[name]
        return ndarrays_to_parameters(list(model.values())), logged

    def _named(self, parameters: Parameters) -> dict[str, Any]:
        names = self._setup.initial_model
        return dict(zip(names, parameters_to_ndarrays(parameters), strict=True))
