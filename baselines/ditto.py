"""Ditto (Li, Hu, Beirami and Smith 2021)."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from pydantic import BaseModel, Field
from torch import Tensor

from lipfed_flwr import InputError, Method, Search, Settings, Task, Turn


class Ditto(Method):
    """Beside the global model w, each site trains its own v on its loss + (lambda / 2) |v - w|^2.

    w is the model that the site received. v starts as the first w, and is what the site uses.
    """

    class Options(BaseModel):
        strength: Annotated[float, Search(0.01, 2, log=True)] = Field(
            0.1, ge=0, description="Pull of a site's model towards the global one. 0 trains alone."
        )

    has_site_models = True

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        if "fedbn" in settings.method.split("+"):
            raise InputError("ditto and fedbn would both train the site's model. Choose one.")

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
