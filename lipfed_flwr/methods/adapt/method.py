"""adapt as a method: the three exchanges after the last round."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.special import logit

from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.core.payload import CORRECT, asking_for, check_counts, check_sums
from lipfed_flwr.core.types import Floats, Indices, Payload, Weights
from lipfed_flwr.data.partition import hold_out
from lipfed_flwr.data.views import Subset
from lipfed_flwr.methods import declarations
from lipfed_flwr.methods.adapt import finishing
from lipfed_flwr.methods.adapt.offsets import (
    MIN_ROWS_OF_A_LABEL,
    MIN_ROWS_TO_MATCH,
    Margins,
    Target,
    correct_at,
    fit_offset,
    has_enough,
)
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.method import Closing, Method, Strategy
from lipfed_flwr.methods.wrapper import StrategyWrapper
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.training.weights import get_weights, update_weights

TOO_FEW = "too few rows"
_LOGITS, _COUNTS, _CORRECT = "adapt.logits", "adapt.counts", "adapt.correct"


class Adapt(declarations.Adapt, Method):
    """After the last round each site may finish the model and move its threshold."""

    has_site_models = True
    needs_only_sums = True
    replies_under_privacy = True  # it then sends only what `turn.released` held

    @classmethod
    def wrap(cls, strategy: Strategy, setup: Setup) -> Strategy:
        is_needed = setup.settings.is_private and _moves_thresholds(setup)
        return _AskForAccuracies(strategy) if is_needed else strategy

    @classmethod
    def close(cls, closing: Closing) -> None:
        closing.ask("finish")
        if not _moves_thresholds(setup := closing.setup):
            return
        closing.fit_threshold()

        def check(client: int, reply: Payload) -> None:
            counts = check_counts(reply, _COUNTS, 2, at_most=setup.group_sizes[client].sum())
            check_sums(reply, _CORRECT, 2, counts)

        replies = closing.ask("count", check=check).values()
        counts, correct = (np.array([r[key] for r in replies]) for key in (_COUNTS, _CORRECT))
        budget = Budget.of(setup.settings)  # Laplace noise, on each of a label's groups
        noise = len(setup.task.groups) / budget.per_round**2 if budget else 0
        target = Target.of(counts, correct, setup.settings, noise)
        closing.ask("shift", vars(target) if target else {})

    def after_training(self) -> None:
        if (released := self.turn.released) and CORRECT in released.means:
            correct = released.means[CORRECT] * released.counts
            if len(self.turn.task.labels) == 2:
                self.turn.state[_COUNTS] = self._by_label(released.counts)
                self.turn.state[_CORRECT] = self._by_label(correct)

    def closing_step(self, step: str) -> Payload:
        if step == "count":
            return self.count()
        if step == "finish":
            self.finish()
        else:
            told = {k: v for k, v in self.turn.received.items() if k in Target.__annotations__}
            self.shift(Target(**told) if told else None)
        return {}

    @classmethod
    def _closing_steps(cls, sites: Sequence[Self], step: str) -> list[Payload]:
        if step != "finish":
            return super()._closing_steps(sites, step)
        _finish(sites)
        return [{} for _ in sites]

    def finish(self) -> None:
        _finish([self])

    def _may_finish(self) -> bool:
        turn, labels = self.turn, self.turn.examples.labels
        if not self.options.steps or is_exact(turn.settings.method):
            return False
        # With two labels, finishing moves the threshold, so the site must be able to move it back.
        rarer = np.bincount(labels, minlength=2).min() if len(turn.task.labels) == 2 else np.inf
        people = turn.examples.people
        has_halves = people is None or len(np.unique(people)) > 1
        if len(labels) < finishing.MIN_ROWS or rarer < MIN_ROWS_OF_A_LABEL or not has_halves:
            turn.site.notes["finishing"] = TOO_FEW
            return False
        return True

    def _judge(self, halves: Sequence[Indices], ends: Sequence[Weights]) -> float:
        """Return the share of the way to go, given the model that each half of the rows led to."""
        turn = self.turn
        start = get_weights(model := turn.site_model())
        logits = {0.0: turn.logits(model, turn.examples)}
        logits |= {share: np.empty_like(logits[0]) for share in finishing.SHARES}
        for unseen, end in zip(halves[::-1], ends, strict=True):
            for share in finishing.SHARES:
                update_weights(model, finishing.blend(start, end, share))
                logits[share][unseen] = turn.logits(model, Subset(turn.examples, unseen))
        share = float(finishing.choose_share(logits, turn.examples.labels))
        turn.site.notes["finishing"] = share
        if share:
            turn.state[_LOGITS] = logits[share]  # it is too sure of the rows that it trained on
        return share

    def count(self) -> Payload:
        """Return the rows and the correct decisions per label, or zeros if they are few."""
        nothing = {_COUNTS: np.zeros(2, np.int64), _CORRECT: np.zeros(2)}
        if self.turn.settings.is_private:
            return {key: self.turn.state.get(key, zeros) for key, zeros in nothing.items()}
        if not has_enough(margins := self._margins(self.turn.state.get(_LOGITS))):
            return nothing
        [correct] = correct_at(margins, np.zeros(1))
        told = self.turn.fewest.counts(1 * (self.turn.examples.labels == self.turn.positive), 2)
        correct = (correct * told / [len(each) for each in margins]).round()
        return {_COUNTS: told, _CORRECT: correct} if told.all() else nothing

    def shift(self, target: Target | None) -> None:
        """Move the site's threshold towards the target, if its rows show a clear gap."""
        turn, margins = self.turn, self._margins(None)
        may_match = bool(turn.site.weights) or min(map(len, margins)) >= MIN_ROWS_TO_MATCH
        if target is None or not (has_enough(margins) and (may_match or target.least_sensitivity)):
            turn.site.notes["offset"] = TOO_FEW
            return
        if not may_match:  # it moves only as far as the sensitivity needs
            target = replace(target, variances=np.inf)
        held_out = self._margins(turn.state[_LOGITS]) if _LOGITS in turn.state else margins
        # What a site's own model gains from knowing its mix of labels, the offset may give back.
        before = (
            self._margins(turn.logits(turn.model, turn.examples)) if turn.site.weights else margins
        )
        accuracy = correct_at(before, np.zeros(1)).sum() / len(turn.examples)
        is_fixed = turn.site.threshold in (0, 1)  # then no offset changes a decision
        offset = 0.0 if is_fixed else fit_offset(held_out, target, margins, accuracy)
        turn.site.notes["offset"] = round(offset, 3)
        if offset:
            turn.site.offsets = offset * np.eye(2)[turn.positive]

    def _margins(self, logits: Floats | None) -> Margins:
        """Without logits, those of the site's model on its training rows."""
        turn, threshold = self.turn, self.turn.site.threshold
        if logits is None:
            logits = turn.logits(turn.site_model(), turn.examples)
        odds = logits[:, turn.positive].astype(np.float64) - logits[:, 1 - turn.positive]
        margins = odds - (0 if threshold is None else logit(threshold))
        is_positive = turn.examples.labels == turn.positive
        return margins[~is_positive], margins[is_positive]

    def _by_label(self, groups: Any) -> Any:
        return groups.reshape(2, -1).sum(axis=1)[[1 - self.turn.positive, self.turn.positive]]


def _finish(sites: Sequence[Adapt]) -> None:
    """Finish on each half of a site's rows and judge on the other. If that helps, finish on all."""
    if not (sites := [site for site in sites if site._may_finish()]):
        return
    steps, turns = sites[0].options.steps, [site.turn for site in sites]
    halves = [
        hold_out(t.examples.labels, 0.5, t.random("halves"), t.examples.people) for t in turns
    ]
    parts = [(site, rows) for site, two in zip(sites, halves, strict=True) for rows in two]
    ends = _finished(parts, (steps + 1) // 2)
    shares = {site: site._judge(halves[k], ends[2 * k : 2 * k + 2]) for k, site in enumerate(sites)}
    parts = [(site, np.arange(len(site.turn.examples))) for site in sites if shares[site]]
    for (site, _), end in zip(parts, _finished(parts, steps), strict=True):
        start = get_weights(site.turn.site_model())
        site.turn.site.weights = finishing.blend(start, end, shares[site])


def _finished(parts: Sequence[tuple[Adapt, Indices]], steps: int) -> list[Weights]:
    """Return each site's model after training on these of its rows."""
    from lipfed_flwr.training.loop import Loop, seed_torch
    from lipfed_flwr.training.stack import train_together

    turns = []
    for site, rows in parts:
        turn = replace(site.turn, steps=0, planned_steps=steps, fades_over=steps)
        turn.model, turn.examples = turn.site_model(), Subset(turn.examples, rows)
        turns.append(turn)
    if parts and parts[0][0].turn.stack:
        return train_together(turns, [[] for _ in turns])
    ends = []
    for turn in turns:
        seed_torch(turn)
        ends.append(Loop(turn).train())
    return ends


def _moves_thresholds(setup: Setup) -> bool:
    return bool(setup.settings.adapt_thresholds) and len(setup.task.labels) == 2


class _AskForAccuracies(StrategyWrapper):
    """A closing step has no privacy budget, so the TPRs are released within the rounds' own."""

    def instruct(self, round: int, clients: list[str]) -> dict[str, Payload]:
        return {client: dict(asking_for(CORRECT)) for client in clients}
