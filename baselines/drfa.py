"""Distributionally robust federated averaging (Deng, Kamani and Mahdavi 2020).

Unlike in the paper, clients are weighted, not sampled by their weights, which have a floor. The
moment is a share of the round. The step is for a whole round and does not decay, and the result is
the last model.
"""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from lipfed_flwr import Batch, FedAvg, Method, Payload, Setup, Turn, Update, Weights

from . import declarations
from .simplex import project

SNAPSHOT, MOMENT, LOSS = "drfa.snapshot.", "drfa.moment", "drfa.loss"
TOTAL_FLOOR = 0.01


class DRFARule(FedAvg):
    """Minimises the worst mixture of the clients' losses, taken at a random moment of local training.

        w <- sum_k lambda_k w_k,   s <- sum_k lambda_k s_k,   lambda <- Proj(lambda + step v)

    s_k is a client's model at that moment. v_k = (K / |U|) F_k(s) in a fresh sample U of the clients,
    and 0 outside it. U is the next round's clients: lambda is not needed until they have replied.
    """

    needs_only_sums = weighs_by_replies = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.state["mixture"] = self.shares.copy()

    def instruct(self, client: int) -> Payload:
        # A share of the round, and not a step's number, since clients may take unequal numbers of steps.
        moment = np.random.default_rng([*b"drfa", self.settings.seed, self.round]).random()
        return {MOMENT: moment} | {k: v for k, v in self.state.items() if k.startswith(SNAPSHOT)}

    def summed_weights(self, updates: list[Update]) -> NDArray[np.float64]:
        return self._next_mixture(updates)[[update.client for update in updates]]

    def _next_mixture(self, updates: list[Update]) -> NDArray[np.float64]:
        mixture, present = self.state["mixture"], [update.client for update in updates]
        if self.options.step and any(key.startswith(SNAPSHOT) for key in self.state):
            ascent = np.zeros_like(mixture)
            ascent[present] = [u.reply[LOSS] * len(mixture) / len(updates) for u in updates]
            floor = TOTAL_FLOOR / len(mixture)
            return project(mixture + self.options.step * ascent, floor=floor)
        return mixture

    def aggregate(self, updates: list[Update]) -> Weights:
        self.state["mixture"] = mixture = self._next_mixture(updates)
        present = [update.client for update in updates]
        snapshots = [
            replace(update, weights={name: update.reply[SNAPSHOT + name] for name in self.model})
            for update in updates
        ]
        for name, array in self.average(snapshots, mixture[present]).items():
            self.state[SNAPSHOT + name] = array
        return self.average(updates, mixture[present])


class DRFA(declarations.DRFA, Method):
    """A client sends its snapshot s_k, and its loss under the last round's averaged snapshot."""

    server_rule = DRFARule
    needs_only_sums, model_replies = True, (SNAPSHOT,)

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup) -> None:
        if not (isinstance(reply[LOSS], float) and reply[LOSS] >= 0):
            raise ValueError(f"'{LOSS}' is not a number of 0 or more")
        for name, known in setup.initial_model.items():
            array = reply[SNAPSHOT + name]
            if np.shape(array) != known.shape or getattr(array, "dtype", "") != known.dtype.name:
                raise ValueError(f"its snapshot of {name} has another shape or type than the model")

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        length = turn.planned_steps or turn.settings.local_epochs * len(turn.examples)
        self._to_go = turn.received[MOMENT] * length  # in steps, or else in examples
        self._snapshot: dict[str, Tensor] = {}

    def transform_batch(self, batch: Batch) -> Batch:
        if self._to_go < 0 and not self._snapshot:  # the moment fell in the step before
            self._snapshot = deepcopy(self.turn.model.state_dict())
        self._to_go -= 1 if self.turn.planned_steps else len(batch.labels)
        return batch

    def reply(self) -> Payload:
        snapshot = self._snapshot or self.turn.model.state_dict()
        arrays = {SNAPSHOT + name: value.cpu().numpy().copy() for name, value in snapshot.items()}
        return arrays | {LOSS: self._loss_of_last_snapshot()}

    def _loss_of_last_snapshot(self) -> float:
        turn = self.turn
        if not any(key.startswith(SNAPSHOT) for key in turn.received):
            return 0.0  # in the first round, where the server does not read it
        turn.require_enough_people()
        model = deepcopy(turn.model)
        model.load_state_dict(
            {name: torch.tensor(turn.received[SNAPSHOT + name]) for name in model.state_dict()}
        )
        logits = torch.tensor(turn.logits(model, turn.examples), dtype=torch.float64)
        return float(cross_entropy(logits, torch.tensor(turn.examples.labels)))
