"""FedAvgM (Hsu, Qi and Brown 2019)."""

from lipfed_flwr import Method, Setup, Weights
from lipfed_flwr.methods.recipe import ServerMomentum
from lipfed_flwr.methods.wrapper import Strategy

from . import declarations


class Momentum(ServerMomentum):
    """Clients start from y[t] = w[t] + momentum (y[t-1] - y[t-2]), where w is the rule's model."""

    def next_state(self, new: Weights) -> Weights:
        state = {}
        for name in self.setup.trainable:
            start = self.start[name]
            state[f"step/{name}"] = start - self.state.get(f"start/{name}", start)
            state[f"start/{name}"] = start
        return state


class FedAvgM(declarations.FedAvgM, Method):
    needs_only_sums = True

    @classmethod
    def wrap(cls, strategy: Strategy, setup: Setup) -> Strategy:
        return Momentum(strategy, setup, setup.settings.fedavgm_momentum)
