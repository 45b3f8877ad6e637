"""LipFed's exchange: subgroup risks and variances in, references out."""

import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np

from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.options import Declaration, options_of
from lipfed_flwr.config.resolve import by_setting_name, resolve_settings
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.core.payload import asking_for
from lipfed_flwr.core.types import Floats, Payload, Scalar
from lipfed_flwr.methods.app_wrapper import AppWrapper, MessageStrategy, Strategy
from lipfed_flwr.methods.group_report import Report
from lipfed_flwr.methods.lipfed.barrier import BarrierShape
from lipfed_flwr.methods.lipfed.options import LipFedOptions
from lipfed_flwr.methods.lipfed.references import capped_references, reference_risks
from lipfed_flwr.training.statistics import VARIANCES

PREFIX = "lipfed."
# From the server.
SHAPE, REFERENCES = PREFIX + "shape", PREFIX + "references"
# From a client, beside its report. A private client leaves them out.
STEPS_HELD, STEPS = PREFIX + "steps-held", PREFIX + "steps"

_MAX_REPORT_AGE = 3
_MAX_T = 1e12  # t grows without bound, and would overflow float32 in a long run


class LipFed(AppWrapper):
    """Adds LipFed to any Flower Strategy, which goes on aggregating as before.

    Clients send their statistics with the training reply, so the references are at least one round
    old. `state` has three rows by client id: its latest risks, its variances, and their round.

    Args:
        strategy: A Strategy from `flwr.serverapp.strategy` or `flwr.server.strategy`. The wrapper is
            used just as it would be. Its clients train with `LipFedBarrier`.
        rounds: The length of the run, from which the warm-up follows.
        **settings: LipFed's settings, such as `tolerance` or `lipfed_weight`.

    Raises:
        InputError: A setting is bad or not LipFed's, or `strategy` is not a Strategy.

    Example:
        strategy = LipFed(flwr.serverapp.strategy.FedAvg(), rounds=30, tolerance=0.05)
        result = strategy.start(grid, initial_arrays, num_rounds=30)
    """

    Options = LipFedOptions
    prefix = PREFIX

    def __init__(
        self, strategy: Strategy | MessageStrategy, /, *, rounds: int, **settings: Any
    ) -> None:
        resolved = resolve_settings(settings | {"rounds": rounds})
        super().__init__(strategy, resolved.rounds)
        self._options = options_of(LipFed, resolved)
        if others := by_setting_name(settings).keys() - Declaration.of(LipFed).fields.keys():
            raise InputError(
                f"'{spelled(min(others))}' is not one of LipFed's settings. Remove it."
            )

    def instruct(self, round: int, clients: list[str]) -> dict[str, Payload]:
        options = self._options
        common = asking_for(options.risk, VARIANCES) | {
            SHAPE: json.dumps(asdict(self._shape(round)))
        }
        if not (self.state and options.weight and round > options.warmup_rounds):
            return dict.fromkeys(clients, common)
        references = self._references(clients)
        return {client: common | {REFERENCES: references[client]} for client in clients}

    def collect(self, round: int, replies: dict[str, Payload]) -> dict[str, Scalar]:
        for client, reply in replies.items():
            if not reply:
                raise RunError(
                    f"Client {client} sent no subgroup statistics. "
                    "Its training must return the barrier's metrics() among its own."
                )
            report = Report.read(reply, PREFIX)
            when = np.full(len(report.counts), round)
            self.state[client] = np.stack(
                [self._sound_risks(client, report), report.variances, when]
            )
        if len(sizes := {rows.shape[1] for rows in self.state.values()}) > 1:
            raise RunError(
                f"Clients sent statistics for {min(sizes)} and for {max(sizes)} labels. Give "
                "LipFedBarrier the same num_classes everywhere."
            )
        # Risks fall as the model learns, so an old one would hold the other clients back.
        self.state = {k: v for k, v in self.state.items() if v[2, 0] > round - _MAX_REPORT_AGE}

        held, steps = (sum(r.get(key, 0) for r in replies.values()) for key in (STEPS_HELD, STEPS))
        return {"constraint_held": held / steps} if steps else {}

    def _sound_risks(self, client: str, report: Report) -> Floats:
        """One impossible number, as from noise that an app adds, would spoil every reference."""
        values = np.stack([report.counts, report.risk_sums, report.variances])
        is_sound = (np.isfinite(values) & (values >= 0)).all(axis=0)
        if not is_sound.all():
            self._console.warn(
                f"Client {client} sent subgroup statistics that are negative or not finite. LipFed "
                "leaves those out."
            )
        return np.where(is_sound, report.risks, np.nan)

    def _shape(self, round: int) -> BarrierShape:
        options = self._options
        growth = min((round - 1) * math.log(options.t_growth), math.log(_MAX_T))
        return BarrierShape(
            t=options.t * math.exp(growth),
            max_slope=options.max_slope or math.inf,
            **options.model_dump(include={"tolerance", "weight", "risk", "reduction", "one_sided"}),
        )

    def _references(self, asked: list[str]) -> dict[str, Floats]:
        clients = sorted({*self.state, *asked}, key=lambda cid: (len(cid), cid))
        unknown = np.full_like(next(iter(self.state.values())), np.nan)
        risks, variances, _ = np.stack([self.state.get(cid, unknown) for cid in clients], axis=1)
        references = reference_risks(risks, variances, self._options.weighting)
        if margin := self._options.reference_margin:
            references = capped_references(references, margin)
        return dict(zip(clients, references, strict=True))
