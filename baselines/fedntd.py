"""Federated not-true distillation (Lee, Jeong, Shin, Bae and Yun 2022)."""

from collections.abc import Callable
from copy import deepcopy
from typing import Annotated

import torch
from pydantic import BaseModel, Field
from torch import Tensor
from torch.nn.functional import kl_div, log_softmax

from lipfed_flwr import Method, Search, Settings, Step, Task, Turn


class FedNTD(Method):
    """Keeps the global model's view of the wrong labels: adds beta tau^2 KL(q_global || q_local).

    q is the softmax of the logits over tau, with the true label's logit removed.
    """

    class Options(BaseModel):
        beta: Annotated[float, Search(0.1, 3, log=True)] = Field(
            1.0, ge=0, description="Weight of the distillation."
        )
        tau: Annotated[float, Search(1, 4)] = Field(1.0, gt=0, description="Temperature.")

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        if len(task.labels) == 2:
            warn("With two labels FedNTD has nothing to distil, so it is exactly FedAvg.")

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
