"""FedAvgM (Hsu, Qi and Brown 2019): levelup's server momentum, for any other method."""

from flwr.server.strategy import Strategy

from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.method import Method
from lipfed_flwr.methods.momentum import ServerMomentum


class FedAvgM(Method):
    @classmethod
    def wrap(cls, strategy: Strategy, setup: Setup) -> Strategy:
        return ServerMomentum(strategy, setup, setup.settings.fedavgm_momentum)
