"""SCAFFOLD, option II (Karimireddy, Kale, Mohri, Reddi, Stich and Suresh 2020).

Unlike in the paper, the correction is added after clipping.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike

from lipfed_flwr import FedAvg, Method, Payload, Setup, Turn, Update, Weights

from . import declarations

CONTROL = "scaffold.control."


class ScaffoldRule(FedAvg):
    """Averages the models by size, and keeps c = sum_k p_k c_k over all clients, present or not."""

    needs_only_sums = True

    def summed_weights(self, updates: list[Update]) -> ArrayLike:
        sizes = [update.size for update in updates]
        return np.stack([sizes, sizes, self.shares[[update.client for update in updates]]])

    def instruct(self, client: int) -> Payload:
        return dict(self.state)

    def aggregate(self, updates: list[Update]) -> Weights:
        for update in updates:
            for key, change in update.reply.items():
                if key.startswith(CONTROL):
                    weighted = self.shares[update.client] * change.astype(np.float64)
                    self.state[key] = np.asarray(self.state.get(key, 0.0) + weighted)
        return super().aggregate(updates)


class Scaffold(declarations.Scaffold, Method):
    """Each gradient gains c - c_k. After training, c_k <- c_k - c + (w - w_k) / (lr A)."""

    server_rule = ScaffoldRule
    needs_only_sums, model_replies = True, (CONTROL,)
    replies_under_privacy = (
        True  # the variates are the model update, rescaled, and as private as that
    )

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup) -> None:
        for key in (key for key in reply if key.startswith(CONTROL)):
            if np.shape(reply[key]) != setup.initial_model[key.removeprefix(CONTROL)].shape:
                raise ValueError(f"'{key}' has another shape than its parameter")

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._start, self._correction = {}, {}
        for name, parameter in turn.parameters.items():
            own = turn.state.setdefault(CONTROL + name, np.zeros(parameter.shape))
            difference = turn.received.get(CONTROL + name, 0.0) - own
            self._correction[name] = torch.as_tensor(difference).to(parameter)
            self._start[name] = parameter.detach().clone()

    def correct_gradients(self) -> None:
        for name, parameter in self.turn.parameters.items():
            assert parameter.grad is not None
            parameter.grad += self._correction[name]

    def reply(self) -> Payload:
        turn, settings = self.turn, self.turn.settings
        distance = settings.learning_rate * effective_steps(turn.steps, settings.momentum)
        changes = {}
        for name, parameter in turn.parameters.items():
            key = CONTROL + name
            moved = (self._start[name].double() - parameter.detach().double()).cpu().numpy()
            changes[key] = np.asarray(moved / distance - turn.received.get(key, 0.0), np.float32)
            turn.state[key] = turn.state[key] + changes[key]
        return changes


def effective_steps(steps: int, momentum: float) -> float:
    """Return A, how far a constant gradient of 1 carries SGD with momentum rho in T steps:

        A = (T - rho (1 - rho^T) / (1 - rho)) / (1 - rho)

    Dividing by T, as the paper does without momentum, would inflate c_k up to tenfold.
    """
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
