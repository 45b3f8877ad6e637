"""What the server tells the user while a run goes on, in the terminal and in TensorBoard."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from lipfed_flwr.config.checksums import changed_code
from lipfed_flwr.config.sections import ReportSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import clients_named, listing
from lipfed_flwr.core.text import duration, figures_in, metric_text
from lipfed_flwr.methods.declarations import remedy_for_noisy_variances
from lipfed_flwr.metrics.crowd import overall
from lipfed_flwr.metrics.performance import area_under_roc
from lipfed_flwr.privacy.budget import Budget, noise_warning, outside_the_guarantee
from lipfed_flwr.server.rounds import RoundLoop, RoundResult, Scores
from lipfed_flwr.server.strategy import statistics_asked_for
from lipfed_flwr.storage.run_folder import TENSORBOARD
from lipfed_flwr.training.statistics import MIN_SHARED_SIZE

Track = Callable[[Sequence[Mapping[str, Any]]], None]
_SUFFIX = ".lipfed"
_COLLAPSED_SHARE, _COMMON_SHARE, _USEFUL_AUC = 0.98, 0.8, 0.6
_USUAL = {
    "accuracy": "accuracy",
    "subgroup_discrepancy": "discrepancy",
    "worst_subgroup_tpr": "worst subgroup",
}
_OF_A_CROWD = {
    "accuracy": "accuracy",
    "accuracy_spread": "spread",
    "worst_tenth_accuracy": "worst tenth",
    "worst_group_tpr": "worst group",
}


def say_devices(loop: RoundLoop, earlier: dict[str, str], console: Console) -> dict[str, str]:
    """Pass on what the clients said of themselves, and return each one's device."""
    by_name = {loop.setup.task.clients[k]: own for k, own in loop.properties.items()}
    users = defaultdict(list)
    for name, own in by_name.items():
        users[own.device].append(name)
    for device, clients in users.items():
        console.say(f"Device {device}: clients {listing(clients, most=12)}")
    for name, own in by_name.items():
        if earlier.get(name, own.device) != own.device:
            console.warn(
                f"The run was resumed on {own.device} after starting on {earlier[name]}, so "
                "it cannot be repeated bit for bit."
            )
        for line in own.slower_because.splitlines():
            console.warn(line)
        for problem in own.problems:
            console.warn(replace(problem, site=name))
    return {name: own.device for name, own in by_name.items()}


def say_what_is_shared(loop: RoundLoop, is_simulated: bool, console: Console) -> None:
    settings, sizes = loop.setup.settings, loop.setup.group_sizes
    if budget := Budget.of(settings):
        noise = "Seeded noise, so not private" if is_simulated else "Secure noise"
        console.say(f"Privacy: {budget}. {noise}. {outside_the_guarantee(settings)}")
        asked, remedy = statistics_asked_for(loop.setup), remedy_for_noisy_variances(settings)
        if warning := noise_warning(settings, budget, sizes, asked, remedy):
            console.warn(warning)
        return
    small, present = ((sizes > 0) & (sizes < MIN_SHARED_SIZE)).sum(), (sizes > 0).sum()
    few = f"{MIN_SHARED_SIZE} training examples"
    if settings.hide_below > MIN_SHARED_SIZE:  # an empty one cannot be told from a small one
        small = sum(own.group_sizes.count(0) for own in loop.properties.values())
        present, few = sizes.size, f"{settings.hide_below} people to train on"
    if small and settings.method != "fedavg" and not loop.runner.exact:
        console.warn(
            f"{small} of {present} subgroups have fewer than {few}. They "
            "share no statistics, so methods that work on subgroups, such as LipFed, cannot see them."
        )


def warn_about_new_code(
    before: dict[str, str], now: dict[str, str], round: int, console: Console
) -> None:
    if changed := changed_code(before, now):
        console.warn(
            f"The code of {listing(changed)} changed after round {round}, so this run mixes two "
            "versions. Start a new run for a result that can be repeated."
        )


class RoundProgress:
    """Makes one line for each round, with the time that is left."""

    def __init__(self, rounds: int, names: list[str], stops_by_itself: bool) -> None:
        self._rounds, self._names, self._stops_by_itself = rounds, names, stops_by_itself
        self._seconds: deque[float] = deque(maxlen=10)
        self._untrained: dict[int, list[int]] = {}

    def note(self, result: RoundResult) -> None:
        self._seconds.append(result.seconds)
        self._untrained[result.round] = result.missing

    def line(self, round: int, scores: Scores | None = None) -> str:
        rounds_left = self._rounds - max(self._untrained, default=self._rounds)
        left = rounds_left * sum(self._seconds) / max(len(self._seconds), 1)
        line = f"Round {round:>{len(str(self._rounds))}}/{self._rounds}  {duration(left):>7} left"
        line = f"Round {round}" if self._stops_by_itself else line
        if scores:
            for name, title in (
                _OF_A_CROWD if "accuracy_spread" in scores.metrics else _USUAL
            ).items():
                line += f"  {title} {metric_text(name, scores.metrics[name]):>5}"
        untrained = self._untrained.get(round, [])
        for what, missing in (("trained", untrained), ("scored", scores.missing if scores else [])):
            if missing:
                line += f"  {what} without {clients_named((self._names[k] for k in missing), 8)}"
        return line


def warn_if_collapsed(scores: Scores, labels: list[str], console: Console) -> None:
    evidence = overall(scores.evidence) if len(labels) == 2 else scores.evidence
    cells, predicted = evidence.cells.sum(axis=(0, 2)), scores.predicted
    if len(labels) == 2:  # so that the warning tells no more than the figures
        predicted = cells.correct + (cells.count - cells.correct)[::-1]
    if np.count_nonzero(cells.count) < 2 and scores.evidence.fewest:
        return
    share = predicted.max() / cells.count.sum()
    # Where one label is nearly all of the data, a sound model predicts it nearly always.
    true_share = cells.count[predicted.argmax()] / cells.count.sum()
    if len(labels) == 2:
        # With a rare label, good scores may stay under the threshold. The report says so.
        auc = area_under_roc(evidence)
        if true_share >= _COMMON_SHARE if math.isnan(auc.value) else auc.low > _USEFUL_AUC:
            return
    if share >= _COLLAPSED_SHARE and 1 - share <= (1 - true_share) / 5:
        console.warn(
            f"The model has collapsed: nearly all of its predictions are "
            f"'{labels[predicted.argmax()]}'. It treats all clients alike, so its low "
            "discrepancy means nothing. Train for longer, change learning-rate, or weaken the method."
        )


@contextmanager
def tracking(settings: ReportSettings) -> Iterator[Track]:
    """Yield a function that takes all the settled rows of `rounds.csv`, and logs the new ones.

    A resumed run replaces its event file, so that no kill can leave a round out or in twice.
    """
    path, written = settings.folder / TENSORBOARD, 0

    @cache
    def writer() -> Any:
        from torch.utils.tensorboard import SummaryWriter

        path.mkdir(0o700, exist_ok=True)
        for file in path.glob(f"events.*{_SUFFIX}"):
            file.unlink()
        # `purge_step` tells a TensorBoard that is open to forget what the old file held.
        return stack.enter_context(SummaryWriter(str(path), purge_step=0, filename_suffix=_SUFFIX))

    def track(rows: Sequence[Mapping[str, Any]]) -> None:
        nonlocal written
        if settings.tracker == "none":
            return
        for row in rows[written:]:
            for name, value in figures_in(row).items():
                writer().add_scalar(name, value, row["round"])
        written = len(rows)
        writer().flush()

    with ExitStack() as stack:
        yield track
