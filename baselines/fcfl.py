"""Fair and consistent federated learning (Cui, Pan, Liang, Zhang and Wang 2021).

Unlike in the paper, one budget serves all clients. It is checked on the smooth gap on training
rows, so too long a step can leave `worst_training_disparity` above it. Of the training settings
only `class-weight` applies, and dropout is off.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linprog
from scipy.special import softmax
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lipfed_flwr import (
    FedAvg,
    InputError,
    Method,
    Payload,
    Settings,
    Setup,
    Task,
    Update,
    Weights,
)

from . import declarations

Array = NDArray[np.float64]
LOSS, DISPARITY, GRADIENT = "fcfl.loss", "fcfl.disparity", "-gradient"
MIN_ROWS = 5  # with fewer, a mean comes close to one example's value


class FCFLRule(FedAvg):
    """Lowers the worst loss F_k, and then all of them, while each disparity B_k keeps to a budget.

        g_F = sum_k softmax(F / t_F)_k grad F_k,   g_B likewise from B,   w <- w - step d

    Stage 1: d lies between g_F and g_B. It maximises d.g_F if the budgets hold, and otherwise d.g_B
    with d.g_F >= 0. Stage 2: d is a mixture of every grad F_k and of g_B, which is 0 if the budgets
    hold. It goes against none of them, and maximises d.mean(grad F_k).
    """

    def aggregate(self, updates: list[Update]) -> Weights:
        options = self.options
        temperatures = self.state.setdefault("temperatures", np.full(2, options.temperature))
        zero = np.zeros(len(updates[0].reply[LOSS + GRADIENT]))
        smooth, worst = np.array([zero, zero]), [0.0, 0.0]
        for row, key in enumerate((LOSS, DISPARITY)):
            if replies := [update.reply for update in updates if key in update.reply]:
                values = np.array([reply[key] for reply in replies])
                shares = softmax(values / temperatures[row])
                smooth[row] = np.einsum("k,kp->p", shares, [r[key + GRADIENT] for r in replies])
                worst[row] = float(values.max())
        holds = worst[1] <= options.budget

        if self.round > options.first_stage_rounds:
            gradients = [update.reply[LOSS + GRADIENT] for update in updates]
            vectors = np.array([*gradients, zero if holds else smooth[1]])
            direction = best_mixture(vectors, vectors[:-1].mean(axis=0), spared=vectors)
        else:
            goal, spared = (smooth[0], smooth[:0]) if holds else (smooth[1], smooth[:1])
            direction = best_mixture(smooth, goal, spared)
            is_flat = 0.1 * np.sqrt(np.square(smooth).sum(axis=1)) <= temperatures
            temperatures[is_flat & (temperatures > 1e-4)] *= options.cooling
        self.logged |= {"worst_training_loss": worst[0], "worst_training_disparity": worst[1]}
        return self.descend(options.step * direction, updates)


def best_mixture(vectors: Array, goal: Array, spared: Array) -> Array:
    """Return the convex mixture d with the largest d.goal, given d.v >= 0 for each v in `spared`."""
    # einsum avoids BLAS, which splits sums by its thread count, and that differs by launcher.
    products = np.einsum("jp,kp->jk", np.array([goal, *spared]), vectors)
    # The solver's tolerances are absolute, and the gradients become small.
    products /= np.abs(products).max(axis=1, keepdims=True).clip(min=1e-300)
    found = linprog(-products[0], -products[1:], np.zeros(len(spared)), [[1] * len(vectors)], [1])
    return np.einsum("k,kp->p", found.x, vectors) if found.success else np.zeros_like(goal)


class FCFL(declarations.FCFL, Method):
    """A client takes no step. It sends F_k and B_k over all its training rows, and their gradients.

    B_k is the gap between the attribute's two values in the mean of sigmoid(10 logit).
    """

    server_rule = FCFLRule

    @classmethod
    def check_model(
        cls, model: nn.Module, settings: Settings, task: Task, warn: Callable[[str], None]
    ) -> None:
        if any(getattr(layer, "track_running_stats", False) for layer in model.modules()):
            raise InputError(
                f"fcfl has no local training, so the BatchNorm of the model '{settings.model}' would "
                "never learn its statistics. Take logistic, mlp or another model without it."
            )

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup) -> None:
        size = sum(setup.initial_model[name].size for name in setup.trainable)
        for key, most in {LOSS: np.inf, DISPARITY: 1}.items():
            if key == LOSS or key in reply:
                if not (isinstance(reply[key], float) and 0 <= reply[key] <= most):
                    raise ValueError(f"'{key}' is not a number from 0 to {most}")
                if (
                    np.shape(gradient := reply[key + GRADIENT]) != (size,)
                    or gradient.dtype != float
                ):
                    raise ValueError(f"'{key + GRADIENT}' is not {size} numbers")

    def reply(self) -> Payload:
        turn, model = self.turn, self.turn.model.eval()
        turn.require_enough_people()
        # The four groups are (label, attribute): (0, 0), (0, 1), (1, 0), (1, 1).
        counted = np.ones((2, 2))
        counted[1 - turn.positive] = self.options.metric == "parity"
        sizes = (counted * turn.group_sizes.reshape(2, 2)).sum(axis=0)
        by_label = np.ones(2) if turn.class_weights is None else turn.class_weights
        for_loss = torch.tensor(by_label / len(turn.examples), device=turn.device)
        for_gap = torch.tensor((counted * [1, -1] / sizes.clip(min=1)).ravel(), device=turn.device)
        parameters = [
            p for _, p in model.named_parameters(remove_duplicate=False) if p.requires_grad
        ]

        def with_gradient(value: Tensor) -> Tensor:
            parts = torch.autograd.grad(
                value, parameters, retain_graph=True, materialize_grads=True
            )
            return torch.cat([value.detach()[None], *(part.flatten() for part in parts)])

        sums = torch.zeros((), device=turn.device)
        for batch in turn.examples.in_order(512):
            features, labels, groups = batch.to(turn.device)
            logits = model(features)
            losses = for_loss[labels] * cross_entropy(logits, labels, reduction="none")
            scores = (10 * (logits[:, turn.positive] - logits[:, 1 - turn.positive])).sigmoid()
            terms = losses.sum(), (for_gap[groups] * scores).sum()
            sums = sums + torch.stack([with_gradient(term) for term in terms])

        loss, gap = sums.cpu().numpy()
        reply = {LOSS: float(loss[0]), LOSS + GRADIENT: loss[1:]}
        is_counted, side = counted.ravel()[turn.examples.groups] > 0, turn.examples.groups % 2
        are_enough = all(turn.fewest.are_enough(is_counted & (side == a)) for a in (0, 1))
        if sizes.min() >= MIN_ROWS and are_enough:
            gap *= np.sign(gap[0])
            reply |= {DISPARITY: min(float(gap[0]), 1.0), DISPARITY + GRADIENT: gap[1:]}
        return reply
