"""FedProx (Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith 2020).

Unlike in the paper, the pull is added after clipping, and every client takes all its steps.
"""

from lipfed_flwr import Method, Turn

from . import declarations


class FedProx(declarations.FedProx, Method):
    """Adds (mu / 2) |w_k - w|^2 to the loss, so each gradient gains mu (w_k - w)."""

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._anchor = {name: value.detach().clone() for name, value in turn.parameters.items()}

    def correct_gradients(self) -> None:
        for name, parameter in self.turn.parameters.items():
            assert parameter.grad is not None
            drift = parameter.detach() - self._anchor[name]
            parameter.grad.add_(drift, alpha=self.options.mu)
