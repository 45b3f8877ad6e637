"""Multiplicative weights with regularisation (Selialia, Chandio and Anwar 2024).

A reconstruction from the paper's abstract and from its authors' code, which holds only parts of the
method. It has not been checked against the paper's equations. It weights labels, whatever
`group-by` is.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax
from torch import Tensor

from lipfed_flwr import (
    Batch,
    FedAvg,
    Method,
    Payload,
    Setup,
    Step,
    Turn,
    Update,
    Weights,
)

from . import declarations

MEASURE, PROBABILITIES, IMPORTANCE = "mwr.measure", "mwr.probabilities", "mwr.importance"
RAISED = "mwr.raised"


class MWRRule(FedAvg):
    """FedAvg. After the warm-up it fixes each label's importance, from the clients that are present:

    I_y in proportion to 1 / mean_k P_k(y),   P_k(y) = k's mean predicted probability of y
    """

    needs_only_sums = True

    def instruct(self, client: int) -> Payload:
        return dict(self.state) or {MEASURE: self.round > self.options.warmup_rounds}

    def aggregate(self, updates: list[Update]) -> Weights:
        if reported := [u.reply[PROBABILITIES] for u in updates if PROBABILITIES in u.reply]:
            inverse = 1 / np.mean(reported, axis=0).clip(min=1e-6)
            self.state.setdefault(IMPORTANCE, inverse / inverse.sum())
        return super().aggregate(updates)


class MWR(declarations.MWR, Method):
    """A client minimises sum_y lambda_y L_y + penalty |w|_1, where L_y is its mean loss on label y.

        lambda_y <- lambda_y exp(step L_y), normalised over the labels that it has

    lambda starts at I, and changes once a turn unless the best label's TPR is under `min_tpr`.
    """

    server_rule = MWRRule
    needs_only_sums = True

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup) -> None:
        if PROBABILITIES in reply:
            values = np.asarray(reply[PROBABILITIES])
            is_shaped = values.shape == (len(setup.task.labels),) and values.dtype.kind == "f"
            if not (is_shaped and values.min() >= 0 and abs(values.sum() - 1) < 1e-6):
                raise ValueError(f"'{PROBABILITIES}' is not a probability for each label")

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._weights: Tensor | None = None
        self._reply: Payload = {}
        if IMPORTANCE in turn.received:
            self._weights = torch.tensor(self._label_factors(), device=turn.device)
        elif turn.received[MEASURE]:
            turn.require_enough_people()
            self._reply[PROBABILITIES] = np.exp(self._log_probabilities()).mean(axis=0)

    def _log_probabilities(self) -> NDArray[np.float64]:
        logits = self.turn.logits(self.turn.model, self.turn.examples)
        return np.asarray(log_softmax(logits.astype(np.float64), axis=1))

    def _label_factors(self) -> NDArray[np.float64]:
        """Update lambda, and return lambda_y n / n_y, the factor on an example's loss."""
        importance, labels = self.turn.received[IMPORTANCE], self.turn.examples.labels
        logs, sizes = self._log_probabilities(), np.bincount(labels, minlength=len(importance))
        losses, tprs = (
            np.bincount(labels, values, minlength=len(sizes)) / sizes.clip(min=1)
            for values in (-logs[np.arange(len(labels)), labels], logs.argmax(axis=1) == labels)
        )
        raised = self.turn.state.setdefault(RAISED, np.zeros(len(sizes)))
        if tprs.max() >= self.options.min_tpr:
            raised += self.options.step * losses
        mixture = softmax(np.where(sizes > 0, np.log(importance) + raised, -np.inf))
        return np.asarray(mixture * len(labels) / sizes.clip(min=1))

    def example_weights(self, batch: Batch) -> Tensor | None:
        return None if self._weights is None else self._weights[batch.labels]

    def loss_term(self, step: Step) -> Tensor | None:
        if self._weights is None or not self.options.penalty:
            return None
        norms = [parameter.abs().sum() for parameter in self.turn.parameters.values()]
        return torch.stack(norms).sum() * float(self.options.penalty)

    def reply(self) -> Payload:
        return self._reply
