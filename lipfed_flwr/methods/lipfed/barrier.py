"""LipFed's loss term: a log barrier on the gap between subgroup risks and their references."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lipfed_flwr.training.statistics import Risk, example_risks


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

    def __init__(
        self, references: NDArray[np.float64], shape: BarrierShape, device: torch.device
    ) -> None:
        self._shape = shape
        self._references = torch.tensor(np.nan_to_num(references), dtype=torch.float32).to(device)
        self._has_reference = torch.tensor(~np.isnan(references)).to(device)
        self._group_ids = torch.arange(len(references), device=device)
        self._steps = torch.zeros((), device=device)
        self._steps_within_tolerance = torch.zeros((), device=device)

    def __call__(self, losses: Tensor, groups: Tensor) -> Tensor:
        """Return the term for a batch, given each example's cross-entropy and group."""
        shape = self._shape
        # A product with the membership matrix is deterministic on a GPU, unlike a scatter.
        membership = (groups[:, None] == self._group_ids).float()
        counts = membership.sum(dim=0)
        each = example_risks(losses.float(), shape.risk)
        if shape.max_risk < math.inf:
            each = each.clamp(max=shape.max_risk)
        risks = each @ membership / counts.clamp(min=1)
        compared = self._has_reference & (counts > 0)

        differences = risks - self._references
        gaps = differences.relu() if shape.one_sided else differences.abs()
        constraint = (gaps * compared).sum()
        if shape.reduction == "mean":
            constraint = constraint / compared.sum().clamp(min=1)

        applies = compared.any()
        self._steps += applies
        self._steps_within_tolerance += applies & (constraint <= shape.tolerance)
        psi = extended_log_barrier(constraint - shape.tolerance, shape.t, shape.max_slope)
        return shape.weight * psi * applies

    def step_counts(self) -> tuple[int, int]:
        """Return on how many steps the constraint held, and on how many it applied."""
        return int(self._steps_within_tolerance), int(self._steps)
