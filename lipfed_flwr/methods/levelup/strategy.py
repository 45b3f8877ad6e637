"""levelup's exchange: LipFed's report in, noise levels and group weights out."""

from dataclasses import replace
from typing import Any

import numpy as np
from flwr.common import FitIns, FitRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy
from numpy.typing import NDArray

from lipfed_flwr.core.payload import asking_for, pack
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.group_report import Report, taken_from
from lipfed_flwr.methods.levelup.imitation import Federation, Imitation, excess_risks
from lipfed_flwr.methods.momentum import ServerMomentum
from lipfed_flwr.methods.wrapper import StrategyWrapper
from lipfed_flwr.privacy.advice import spread_errors
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.training.statistics import BOUNDED, VARIANCES

PREFIX = "levelup."
NOISE_STDS, GROUP_WEIGHTS = PREFIX + "noise-stds", PREFIX + "group-weights"
IMITATED_SHARE = "imitated_share"
# Round 2 brings the first risks of a trained model. An untrained one serves everyone equally badly.
FIRST_ROUND = 3
_CLEAR_GAP = 0.03


class LevelUp(StrategyWrapper):
    """While no client has a peer to imitate, the server rule inside runs as it would alone.

    `state` has each client's latest report, and its excess risks summed over its turns. A gap that
    was once clear stays on record: training risks hide it as the noisy client is memorised.
    """

    def __init__(self, strategy: Strategy, setup: Setup) -> None:
        self._momentum = ServerMomentum(strategy, setup, 0)
        super().__init__(self._momentum)
        self._settings, self._num_labels = setup.settings, len(setup.task.labels)
        shape = setup.group_sizes.shape
        self.state = {name: np.zeros(shape) for name in ("counts", "risks", "variances")}
        self.state |= {name: np.zeros(shape[0]) for name in ("excess-sums", "turns")}
        self.state["clear-gaps"] = np.zeros((shape[0], shape[0]), dtype=bool)
        self._imitated_share = 0.0

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        settings, state = self._settings, self.state
        imitation = Imitation.of(self._clients(), settings.levelup_power, settings.levelup_keep)
        self._imitated_share = float(imitation.chances.sum(axis=1).mean())
        self._momentum.momentum = settings.levelup_momentum if self._imitated_share else 0

        common: dict[str, Any] = asking_for(BOUNDED, VARIANCES)
        if self._imitated_share and (power := settings.levelup_group_power):
            common[GROUP_WEIGHTS] = imitation.group_weights(state["risks"], state["counts"], power)
        added = []
        for proxy, request in super().configure_fit(server_round, parameters, client_manager):
            levels = imitation.levels(int(proxy.cid))
            own = {NOISE_STDS: levels} if levels.any() else {}
            added.append((proxy, replace(request, config=request.config | pack(common | own))))
        return added

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        plain, reports = [], {}
        for proxy, result in results:
            ours, rest = taken_from(result, PREFIX)
            reports[int(proxy.cid)] = Report.read(ours, PREFIX)
            plain.append((proxy, rest))
        if server_round + 1 >= FIRST_ROUND:
            self._remember(reports)
        parameters, logged = super().aggregate_fit(server_round, plain, failures)
        return parameters, logged | {IMITATED_SHARE: self._imitated_share}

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

    def _gaps(self) -> NDArray[np.float64]:
        """Return at [k, j] how far j's risk has been above k's, as a mean over their turns."""
        excess = self.state["excess-sums"] / np.maximum(self.state["turns"], 1)
        return np.asarray(excess - excess[:, None])
