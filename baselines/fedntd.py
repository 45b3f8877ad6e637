"""Federated not-true distillation (Lee, Jeong, Shin, Bae and Yun 2022).

Unlike in the paper, the teacher is in eval mode.
"""

from copy import deepcopy

import torch
from torch import Tensor
from torch.nn.functional import kl_div, log_softmax

from lipfed_flwr import Method, Step, Turn

from . import declarations


class FedNTD(declarations.FedNTD, Method):
    """Keeps the global model's view of the wrong labels: adds beta tau^2 KL(q_global || q_local).

    q is the softmax of the logits over tau, with the true label's logit removed.
    """

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._teacher = deepcopy(turn.model).eval()

    def loss_term(self, step: Step) -> Tensor | None:
        beta: float = self.options.beta
        tau: float = self.options.tau
        if not beta:
            return None
        with torch.no_grad():
            teacher_logits = self._teacher(step.batch.features)
        # The column is removed. Masking it with -inf would make the divergence NaN.
        columns = torch.arange(step.logits.shape[1] - 1, device=step.logits.device)
        not_true = columns + (columns >= step.batch.labels[:, None])
        student, teacher = (
            log_softmax(logits.gather(1, not_true) / tau, dim=1)
            for logits in (step.logits, teacher_logits)
        )
        return beta * tau**2 * kl_div(student, teacher, reduction="batchmean", log_target=True)
