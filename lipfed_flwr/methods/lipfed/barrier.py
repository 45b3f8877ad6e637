"""LipFed's loss term: a log barrier on the gap between subgroup risks and their references."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lipfed_flwr.core.payload import BOUNDED
from lipfed_flwr.core.types import Floats
from lipfed_flwr.training.statistics import Risk


def extended_log_barrier(z: Tensor, t: float, max_slope: float = math.inf) -> Tensor:
    """Return psi(z): the paper's Equation 7, continued as a line where the log would blow up.

        psi(z) = -ln(-z) / t                   if z < -1 / (t s)
                 s z + (ln(t s) + 1) / t       otherwise,   with s = min(t, max_slope)

    Without a cap this is the extension of Kervadec et al. (2019), which the paper cites.
    """
    slope = min(t, max_slope)
    joint = -1 / (t * slope)
    # The clamp keeps the branch that `where` discards from making the gradient NaN.
    logarithm = -torch.log(-z.clamp(max=joint)) / t
    return torch.where(z < joint, logarithm, slope * z + (math.log(t * slope) + 1) / t)


@dataclass(frozen=True)
class BarrierShape:
    """All that defines the barrier in one round, apart from the references."""

    t: float
    tolerance: float
    weight: float
    max_slope: float
    risk: Risk
    reduction: Literal["mean", "sum"]
    one_sided: bool
    max_risk: float = math.inf
    """With privacy on, references are means of clipped risks, so a client clips its own alike."""


class Barrier:
    """weight * psi(C - tolerance) for one client in one round, with C from Equation 6:

        C = mean (or sum) over g of |R[g] - ref[g]|

    R[g] is the mean risk of the batch's examples in group g. A group that is absent from the
    batch, or whose reference is NaN, is left out. No step reads a value back from the device.
    """

    def __init__(self, references: Floats, shape: BarrierShape, device: torch.device) -> None:
        self._shape = shape
        self._references = torch.tensor(np.nan_to_num(references), dtype=torch.float32).to(device)
        has_reference = ~np.isnan(references)
        group_ids = np.where(has_reference, np.arange(len(references)), -1)
        self._group_ids = torch.from_numpy(group_ids).to(device)
        weight, slope = torch.tensor(float(shape.weight)).to(device), min(shape.t, shape.max_slope)
        self._on_the_log, self._on_the_line = weight / shape.t, weight * slope
        self._least_room = 1 / (shape.t * slope)
        self._steps: list[tuple[Tensor, Tensor]] = []
        """Each step's tolerance - C, and how many groups it compared."""

    def __call__(self, losses: Tensor, groups: Tensor) -> Tensor:
        """Return a term with the barrier's gradient, given each example's cross-entropy and group."""
        losses = losses.float()
        return losses @ self._gradient(losses.detach(), groups)

    def _gradient(self, losses: Tensor, groups: Tensor) -> Tensor:
        """By the chain rule, which takes half as many operations as autograd would:

        d / d loss[i] = weight psi'(C - tolerance) (dC / dR[g]) risk'(loss[i]) / count[g]
        """
        shape = self._shape
        # A product with the membership matrix is deterministic on a GPU, unlike a scatter.
        membership = (groups[:, None] == self._group_ids).float()
        counts = membership.sum(dim=0)
        compared, counts = counts.sign(), counts.clamp(min=1)
        each = -(-losses).expm1() if shape.risk == BOUNDED else losses  # 1 - p, or -ln p
        clipped = each if shape.max_risk == math.inf else each.clamp(max=shape.max_risk)
        differences = (clipped @ membership / counts - self._references) * compared
        gaps = differences.relu() if shape.one_sided else differences

        signs, number = gaps.sign(), compared.sum()
        divisor = number.clamp(min=1) if shape.reduction == "mean" else 1
        room = shape.tolerance - (gaps * signs).sum() / divisor
        self._steps.append((room, number))
        slope = torch.where(room > self._least_room, self._on_the_log / room, self._on_the_line)

        gradient = (slope / divisor * signs / counts)[groups]
        if clipped is not each:
            gradient = gradient * (each <= shape.max_risk)
        return gradient * (1 - each) if shape.risk == BOUNDED else gradient

    def last_value(self) -> Tensor:
        """Return the barrier's value on the last batch, or 0 if that had nothing to compare."""
        shape, (room, number) = self._shape, self._steps[-1]
        return shape.weight * extended_log_barrier(-room, shape.t, shape.max_slope) * (number > 0)

    def step_counts(self) -> tuple[int, int]:
        """Return on how many steps the constraint held, and on how many it applied."""
        if not self._steps:
            return 0, 0
        rooms, numbers = map(torch.stack, zip(*self._steps, strict=True))
        return int(((rooms >= 0) & (numbers > 0)).sum()), int((numbers > 0).sum())
