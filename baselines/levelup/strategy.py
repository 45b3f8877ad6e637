"""levelup's exchange: LipFed's report in, noise levels and group weights out."""

import numpy as np

from lipfed_flwr import Setup
from lipfed_flwr.core.payload import BOUNDED, VARIANCES, asking_for
from lipfed_flwr.core.types import Floats, Payload, Scalar
from lipfed_flwr.methods.group_report import Report
from lipfed_flwr.methods.wrapper import Strategy, StrategyWrapper
from lipfed_flwr.privacy.budget import Budget, spread_errors

from ..declarations import LevelUp
from ..fedavgm import Momentum
from .imitation import Federation, Imitation, excess_risks

PREFIX = "levelup."
NOISE_STDS, GROUP_WEIGHTS = PREFIX + "noise-stds", PREFIX + "group-weights"
IMITATED_SHARE = "imitated_share"
_CLEAR_GAP = 0.03


class LevelUpStrategy(StrategyWrapper):
    """While no client has a peer to imitate, the server rule inside runs as it would alone.

    `state` has each client's latest report, and its excess risks summed over its turns. A gap that
    was once clear stays on record: training risks hide it as the noisy client is memorised.
    """

    prefix = PREFIX

    def __init__(self, strategy: Strategy, setup: Setup) -> None:
        self._momentum = Momentum(strategy, setup, 0)
        super().__init__(self._momentum)
        self._settings, self._num_labels = setup.settings, len(setup.task.labels)
        shape = setup.group_sizes.shape
        self.state = {name: np.zeros(shape) for name in ("counts", "risks", "variances")}
        self.state |= {name: np.zeros(shape[0]) for name in ("excess-sums", "turns")}
        self.state["clear-gaps"] = np.zeros((shape[0], shape[0]), dtype=bool)

    def prepare(self, round: int) -> None:
        settings = self._settings
        self._imitation = Imitation.of(
            self._clients(), settings.levelup_power, settings.levelup_keep
        )
        self._imitated_share = float(self._imitation.chances.sum(axis=1).mean())
        is_on = self._imitated_share and not settings.server_momentum
        self._momentum.momentum = settings.levelup_momentum if is_on else 0

    def instruct(self, round: int, clients: list[str]) -> dict[str, Payload]:
        imitation, state = self._imitation, self.state
        common: Payload = asking_for(BOUNDED, VARIANCES)
        if self._imitated_share and (power := self._settings.levelup_group_power):
            common[GROUP_WEIGHTS] = imitation.group_weights(state["risks"], state["counts"], power)
        levels = {client: imitation.levels(int(client)) for client in clients}
        return {k: common | {NOISE_STDS: own} if own.any() else common for k, own in levels.items()}

    def collect(self, round: int, replies: dict[str, Payload]) -> dict[str, Scalar]:
        if round + 1 >= LevelUp.FIRST_ROUND:
            self._remember({int(k): Report.read(reply, PREFIX) for k, reply in replies.items()})
        return {IMITATED_SHARE: self._imitated_share}

    def _clients(self) -> Federation:
        state, budget = self.state, Budget.of(self._settings)
        counts = state["counts"]
        return Federation(
            counts,
            state["risks"],
            state["variances"],
            is_worse_served=state["clear-gaps"] | (self._gaps() > 0),
            privacy_errors=spread_errors(budget, counts) if budget else np.zeros_like(counts),
            num_labels=self._num_labels,
        )

    def _remember(self, reports: dict[int, Report]) -> None:
        state, clients = self.state, sorted(reports)
        for client, report in reports.items():
            state["counts"][client], state["variances"][client] = report.counts, report.variances
            state["risks"][client] = np.nan_to_num(report.risks)
        # Only risks of the same model are compared.
        state["excess-sums"][clients] += excess_risks(
            state["risks"][clients], state["counts"][clients]
        )
        state["turns"][clients] += 1
        has_reported = state["turns"] > 0
        state["clear-gaps"] |= (self._gaps() > _CLEAR_GAP) & np.outer(has_reported, has_reported)

    def _gaps(self) -> Floats:
        """Return at [k, j] how far j's risk has been above k's, as a mean over their turns."""
        excess = self.state["excess-sums"] / np.maximum(self.state["turns"], 1)
        return np.asarray(excess - excess[:, None])
