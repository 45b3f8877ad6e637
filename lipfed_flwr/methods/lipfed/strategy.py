"""LipFed's exchange: subgroup risks and variances in, references out."""

import json
import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from flwr.common import FitIns, FitRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy
from numpy.typing import NDArray

from lipfed_flwr.config.resolve import by_setting_name, resolve_settings
from lipfed_flwr.config.settings import LIPFED, names_in, spelled
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.core.payload import asking_for, pack
from lipfed_flwr.methods.group_report import Report, taken_from
from lipfed_flwr.methods.lipfed.barrier import BarrierShape
from lipfed_flwr.methods.lipfed.references import capped_references, reference_risks
from lipfed_flwr.methods.wrapper import StrategyWrapper
from lipfed_flwr.training import statistics

PREFIX = "lipfed."
# From the server.
SHAPE, REFERENCES = PREFIX + "shape", PREFIX + "references"
# From a client, beside its report. A private client leaves them out.
STEPS_HELD, STEPS = PREFIX + "steps-held", PREFIX + "steps"

_MAX_REPORT_AGE = 3
_MAX_T = 1e12  # t grows without bound, and would overflow float32 in a long run


class LipFed(StrategyWrapper):
    """Adds LipFed to any Flower Strategy, which goes on aggregating as before.

    Clients send their statistics with the training reply, so it takes no extra exchange, and the
    references are at least one round old. `rounds` is the length of the run, from which the warm-up follows.
    The other keyword arguments are the LipFed settings, such as `tolerance`.

    `state` has three rows by client id: its latest risks, its variances, and that report's round.
    """

    def __init__(self, strategy: Strategy, /, *, rounds: int, **settings: Any) -> None:
        super().__init__(strategy)
        if not isinstance(strategy, Strategy):
            raise InputError("LipFed wraps an instance of a flwr.server.strategy.Strategy.")
        for name in by_setting_name(settings).keys() - names_in(LIPFED):
            raise InputError(f"'{spelled(name)}' is not one of LipFed's settings. Leave it out.")
        self._settings = resolve_settings(settings | {"rounds": rounds})

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        requests = super().configure_fit(server_round, parameters, client_manager)
        shape = json.dumps(asdict(self._shape(server_round)))
        is_warm = server_round > (self._settings.lipfed_warmup_rounds or 0)
        is_on = is_warm and self._settings.lipfed_weight > 0
        references = self._references([proxy.cid for proxy, _ in requests]) if is_on else {}
        asked = asking_for(self._settings.lipfed_risk, statistics.VARIANCES)
        added = []
        for proxy, request in requests:
            own = {REFERENCES: references[proxy.cid]} if references else {}
            config = request.config | asked | pack({SHAPE: shape, **own})
            added.append((proxy, replace(request, config=config)))
        return added

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        plain, steps_held, steps = [], 0, 0
        for proxy, result in results:
            ours, rest = taken_from(result, PREFIX)
            if not ours:
                raise RunError(
                    f"Client {proxy.cid} sent no subgroup statistics. "
                    "Its fit() must return the barrier's metrics() among its own."
                )
            report = Report.read(ours, PREFIX)
            when = np.full(len(report.counts), server_round)
            self.state[proxy.cid] = np.stack([report.risks, report.variances, when])
            steps_held, steps = steps_held + ours.get(STEPS_HELD, 0), steps + ours.get(STEPS, 0)
            plain.append((proxy, rest))

        # Risks fall as the model learns, so an old one would hold the other clients back.
        recent = server_round - _MAX_REPORT_AGE
        self.state = {cid: v for cid, v in self.state.items() if v[2, 0] > recent}

        parameters, logged = super().aggregate_fit(server_round, plain, failures)
        return parameters, logged | ({"constraint_held": steps_held / steps} if steps else {})

    def _shape(self, server_round: int) -> BarrierShape:
        settings = self._settings
        growth = min((server_round - 1) * math.log(settings.lipfed_t_growth), math.log(_MAX_T))
        return BarrierShape(
            t=settings.lipfed_t * math.exp(growth),
            tolerance=settings.tolerance,
            weight=settings.lipfed_weight,
            max_slope=settings.lipfed_max_slope or math.inf,
            risk=settings.lipfed_risk,
            reduction=settings.lipfed_reduction,
            one_sided=settings.lipfed_one_sided,
        )

    def _references(self, asked: list[str]) -> dict[str, NDArray[np.float64]]:
        if not self.state:
            return {}
        clients = sorted({*self.state, *asked}, key=lambda cid: (len(cid), cid))
        unknown = np.full_like(next(iter(self.state.values())), np.nan)
        risks, variances, _ = np.stack([self.state.get(cid, unknown) for cid in clients], axis=1)
        references = reference_risks(risks, variances, self._settings.lipfed_weighting)
        if margin := self._settings.lipfed_reference_margin:
            references = capped_references(references, margin)
        return dict(zip(clients, references, strict=True))
