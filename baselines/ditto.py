"""Ditto (Li, Hu, Beirami and Smith 2021).

Unlike in the paper, the pull is added after clipping, and one strength serves all sites.
"""

from functools import partial

from torch import Tensor

from lipfed_flwr import Method, Turn

from . import declarations


class Ditto(declarations.Ditto, Method):
    """Beside the global model w, each site trains its own v on its loss + (lambda / 2) |v - w|^2.

    w is the model that the site received. v starts as the first w, and is what the site uses.
    """

    has_site_models = True

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._own = turn.site_model()
        self._anchor = {name: value.detach().clone() for name, value in turn.parameters.items()}

    def after_training(self) -> None:
        self.train(self._own, partial(Pull, anchor=self._anchor, strength=self.options.strength))
        self.turn.keep(self._own)


class Pull(Method):
    """Each gradient gains lambda (v - w)."""

    def __init__(self, turn: Turn, anchor: dict[str, Tensor], strength: float) -> None:
        super().__init__(turn)
        self._anchor, self._strength = anchor, strength

    def correct_gradients(self) -> None:
        for name, parameter in self.turn.parameters.items():
            assert parameter.grad is not None
            parameter.grad.add_(parameter.detach() - self._anchor[name], alpha=self._strength)
