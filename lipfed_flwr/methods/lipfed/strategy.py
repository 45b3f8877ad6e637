"""LipFed's exchange: subgroup risks and variances in, references or weights out."""

import json
import math
from typing import Any

import numpy as np

from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.options import Declaration, options_of
from lipfed_flwr.config.resolve import by_setting_name, resolve_settings
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.core.payload import BOUNDED, VARIANCES, asking_for
from lipfed_flwr.core.types import Floats, Payload, Scalar
from lipfed_flwr.methods.app_wrapper import AppWrapper, MessageStrategy, Strategy
from lipfed_flwr.methods.fedavg import FedAvg
from lipfed_flwr.methods.group_report import Report
from lipfed_flwr.methods.lipfed.options import LipFedOptions
from lipfed_flwr.methods.lipfed.references import (
    capped_references,
    constraints_of,
    factors_and_margins,
    reference_risks,
    without_the_misled,
)
from lipfed_flwr.metrics.intervals import ratio

PREFIX = "lipfed."
# From the server.
SHAPE, REFERENCES = PREFIX + "shape", PREFIX + "references"
WEIGHT, MARGINS = PREFIX + "weight", PREFIX + "margins"
# From a client, beside its report. A private client leaves them out.
STEPS_HELD, STEPS = PREFIX + "steps-held", PREFIX + "steps"
IS_WEIGHTED = PREFIX + "is-weighted"  # its number of examples has its weight in it already

_MAX_REPORT_AGE = 3
_NEW_RISKS_SHARE = 0.2
_MAX_T = 1e12  # t grows without bound, and would overflow float32 in a long run


class LipFed(AppWrapper):
    """Adds LipFed to any Flower Strategy, which goes on doing the aggregation.

    Under the default preset it tells that Strategy that worse-served clients have more examples.
    Those weights are fixed before the round and sent with it, so a client can apply its own.

    Clients send their statistics with the training reply, so the references are at least one round
    old. `state` has three rows by client id: its latest risks, its variances, and their round.

    References come from the last three rounds' reports. Where few clients train in a round, an older
    report moves with those, so it keeps its gap to them until its client is drawn again.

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
    num_labels: int | None = None
    """Unset: the groups are the labels."""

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
        is_own_app = not isinstance(self._inside[-1], FedAvg)  # our runs have warned already
        if is_own_app and (warning := self._options.warning()):
            self._console.warn(warning)
        self._weights: dict[str, float] = {}
        self._have_weighted: set[str] = set()
        # Flower's privacy wrappers size their noise for the weights that they expect.
        self._has_weights = self._options.barrier == "round" and not self._has_flowers_privacy

    def instruct(self, round: int, clients: list[str]) -> dict[str, Payload]:
        options, self._weights = self._options, {}
        common = asking_for(options.risk, VARIANCES) | {SHAPE: self._shape(round)}
        if not (clients and self._is_on(round)):
            return dict.fromkeys(clients, common)
        risks, references = self._risks_and_references(clients)
        if options.barrier == "minibatch":
            return {
                k: common | {REFERENCES: own} for k, own in zip(clients, references, strict=True)
            }
        factors, margins = factors_and_margins(risks, references, options)
        weights = factors / factors.max() if self._has_weights else np.ones(len(clients))
        self._weights = dict(zip(clients, weights.tolist(), strict=True))
        pairs = zip(clients, margins, strict=True)
        return {k: common | {WEIGHT: self._weights[k], MARGINS: own} for k, own in pairs}

    def collect(self, round: int, replies: dict[str, Payload]) -> dict[str, Scalar]:
        self._have_weighted = {k for k, reply in replies.items() if reply.get(IS_WEIGHTED)}
        before = self._recent(round - 1)
        for client, reply in replies.items():
            if not reply:
                raise RunError(
                    f"Client {client} sent no subgroup statistics. "
                    "Its training must return the barrier's metrics() among its own."
                )
            report = Report.read(reply, PREFIX)
            risks = self._steadied(round, client, self._sound_risks(client, report))
            self.state[client] = np.array([risks, report.variances, [round] * len(risks)])
        if len(sizes := {rows.shape[1] for rows in self.state.values()}) > 1:
            raise RunError(
                f"Clients sent statistics for {min(sizes)} and for {max(sizes)} labels. Give "
                "LipFedBarrier the same num_classes everywhere."
            )
        # Risks fall as the model learns, so an old one would hold the other clients back.
        turn = (len(self.state) - 1) // len(replies) if replies else 1  # in rounds
        age = _MAX_REPORT_AGE * max(turn, 1)
        self.state = {k: v for k, v in self.state.items() if v[2, 0] > round - age}
        if len(recent := self._recent(round)) < len(self.state):
            change = np.nan_to_num(_mean_risks(recent) - _mean_risks(before))
            for client in self.state.keys() - recent.keys():
                risks, *others = self.state[client]
                self.state[client] = np.array([np.maximum(risks + change, 0), *others])

        if self._options.barrier == "round" and replies and self._is_on(round):
            constraints = constraints_of(*self._risks_and_references([*replies]))
            return {"constraint_held": float(np.mean(constraints <= self._options.tolerance))}
        held, steps = (sum(r.get(key, 0) for r in replies.values()) for key in (STEPS_HELD, STEPS))
        return {"constraint_held": held / steps} if steps else {}

    def aggregated(self, model: Any, results: list[Any]) -> Any:
        # Flower's secure aggregation gives every result the same object, which holds the sum.
        is_summed = len(results) > 1 and len({id(each.parameters) for _, each in results}) == 1
        unweighted = {proxy.cid for proxy, _ in results} - self._have_weighted
        if is_summed and unweighted and self._has_weights and self._options.weight:
            raise InputError(
                "The clients' models arrive already summed, as under SecAgg+, so the server cannot "
                "weight them. In fit, take size = barrier.weighted(len(loader.dataset)) before "
                "barrier.metrics(), and return that as the number of examples."
            )
        return model

    def _counted_sizes(self, round: int, sizes: dict[str, Any]) -> dict[str, Any]:
        clients = sorted(sizes)  # so that the order of the replies changes no bit
        weights = [1 if k in self._have_weighted else self._weights.get(k, 1) for k in clients]
        if set(weights) <= {1} or not any(sizes.values()):
            return {}
        own = np.array([sizes[client] for client in clients])
        counted = own * weights
        return dict(zip(clients, (counted * (own.sum() / counted.sum())).tolist(), strict=True))

    def _is_on(self, round: int) -> bool:
        """Round 1 has only the risks of an untrained model."""
        options = self._options
        return bool(self.state and options.weight and round > max(options.warmup_rounds, 1))

    def _recent(self, round: int) -> dict[str, Floats]:
        return {k: v for k, v in self.state.items() if v[2, 0] > round - _MAX_REPORT_AGE}

    def _steadied(self, round: int, client: str, risks: Floats) -> Floats:
        """Mix the new risks into the remembered ones, or sites would take turns at being worst."""
        old = self.state[client][0] if client in self.state else None
        if self._options.barrier != "round" or old is None or old.shape != risks.shape:
            return risks
        share = np.clip(_NEW_RISKS_SHARE * (round - self.state[client][2, 0]), _NEW_RISKS_SHARE, 1)
        return np.where(np.isnan(old), risks, old + share * (risks - old))

    def _sound_risks(self, client: str, report: Report) -> Floats:
        """One impossible number, as from noise that an app adds, would spoil every reference."""
        values = np.array([report.counts, report.risk_sums, report.variances])
        if (is_sound := (values >= 0) & (values < np.inf)).all():
            return report.risks
        self._console.warn(
            f"Client {client} sent subgroup statistics that are negative or not finite. LipFed "
            "leaves those out."
        )
        return np.where(is_sound.all(axis=0), report.risks, np.nan)

    def _shape(self, round: int) -> str:
        """Return the fields of this round's `BarrierShape`, as JSON."""
        options = self._options
        growth = min((round - 1) * math.log(options.t_growth), math.log(_MAX_T))
        shape = {"t": options.t * math.exp(growth), "max_slope": options.max_slope or math.inf}
        given = options.model_dump(
            include={"tolerance", "weight", "risk", "reduction", "one_sided"}
        )
        return json.dumps(shape | given)

    def _risks_and_references(self, asked: list[str]) -> tuple[Floats, Floats]:
        """Return a row of each for every client that is asked for."""
        recent = self._recent(max(rows[2, 0] for rows in self.state.values()))
        clients = sorted({*recent, *asked}, key=lambda cid: (len(cid), cid))
        unknown = np.full_like(next(iter(self.state.values())), np.nan)
        risks, variances, _ = np.stack([self.state.get(cid, unknown) for cid in clients], axis=1)
        if self._options.barrier == "round" and self._options.risk == BOUNDED:
            risks = without_the_misled(risks, self.num_labels or risks.shape[1])
        references = reference_risks(risks, variances, self._options.weighting)
        if margin := self._options.reference_margin:
            references = capped_references(references, margin)
        places = {client: place for place, client in enumerate(clients)}
        rows = [places[client] for client in asked]
        return risks[rows], references[rows]


def _mean_risks(reports: dict[str, Floats]) -> Floats:
    risks = np.array([reports[client][0] for client in sorted(reports)])
    return ratio(np.nansum(risks, axis=0), np.isfinite(risks).sum(axis=0))
