"""One run from start to end: the round loop, with its progress and its run folder."""

import logging
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np

from lipfed_flwr.console import Console
from lipfed_flwr.errors import RunError, listing
from lipfed_flwr.fairness.statistics import MIN_SHARED_SIZE
from lipfed_flwr.federation.nodes import ClientError, Nodes
from lipfed_flwr.federation.plan import Plan
from lipfed_flwr.federation.rounds import RoundLoop, RoundResult, Scores
from lipfed_flwr.results.folder import CLIENT_STATE, RunFolder
from lipfed_flwr.results.report import write_report
from lipfed_flwr.results.run import Run
from lipfed_flwr.results.text import duration, number, percent
from lipfed_flwr.training.hooks import Payload

_COLLAPSED_SHARE = 0.98


def serve(nodes: Nodes, plan: Plan, console: Console) -> Run:
    """Train as planned. If that fails, the folder says why, and `RunError` is raised."""
    settings, task = plan.settings, plan.task
    console = console.for_one_run(plan.warnings)
    folder = RunFolder(Path(str(settings.out)), settings, task)
    console.say(
        f"Training {settings.method} on {settings.dataset}: {len(task.clients)} clients, "
        f"{settings.model}, {settings.rounds} rounds, seed {settings.seed}"
    )
    try:
        _train(nodes, plan, folder, console)
    except Exception as error:  # a user's server rule can raise anything
        message = _explain(error, plan, folder.rounds_completed + 1)
        folder.fail(message, console.warnings)
        _report(Run(folder.path), console)
        raise RunError(message) from error
    shutil.rmtree(folder.path / CLIENT_STATE, ignore_errors=True)
    run = Run(folder.path)
    _report(run, console)
    return run


def _report(run: Run, console: Console) -> None:
    try:
        write_report(run)
    except Exception as error:  # the results are safe, and must not be lost to a picture
        console.warn(f"The report could not be written ({error}). Try `lipfed report {run.path}`.")


def _train(nodes: Nodes, plan: Plan, folder: RunFolder, console: Console) -> None:
    loop = RoundLoop(nodes, plan)
    folder.record_devices(_say_devices(loop.greetings, plan.task.clients, console))
    _warn_about_small_subgroups(loop.greetings, plan, console)
    recent: list[float] = []
    for result in loop:
        metrics = result.scores.counts.metrics() if result.scores else {}
        folder.record_round(result.round, result.seconds, metrics, result.logged)
        recent = [*recent[-9:], result.seconds]
        console.say(_progress(result, metrics, plan.settings.rounds, sum(recent) / len(recent)))
    assert result.scores is not None
    _warn_if_collapsed(result.scores, plan.task.labels, console)
    folder.complete(result.model, result.scores.counts, console.warnings)


def _say_devices(greetings: list[Payload], names: list[str], console: Console) -> dict[str, str]:
    devices = {name: greeting["device"] for name, greeting in zip(names, greetings, strict=True)}
    users = defaultdict(list)
    for name, device in devices.items():
        users[device].append(name)
    for device, clients in users.items():
        console.say(f"Device {device}: clients {listing(clients, most=12)}")
    for greeting in greetings:
        if cause := greeting["gpu-unused-because"]:
            console.warn(f"A GPU is present but unused, because {cause}.")
    return devices


def _warn_about_small_subgroups(greetings: list[Payload], plan: Plan, console: Console) -> None:
    sizes = np.stack([greeting["group-sizes"] for greeting in greetings])
    small, present = ((sizes > 0) & (sizes < MIN_SHARED_SIZE)).sum(), (sizes > 0).sum()
    if small and plan.settings.method != "fedavg":
        console.warn(
            f"{small} of {present} subgroups have fewer than {MIN_SHARED_SIZE} training examples. They "
            "share no statistics, so methods that work on subgroups, such as LipFed, cannot see them."
        )


def _progress(result: RoundResult, metrics: dict[str, float], rounds: int, pace: float) -> str:
    line = f"Round {result.round:>{len(str(rounds))}}/{rounds}"
    line += f"  {duration((rounds - result.round) * pace):>7} left"
    if metrics:
        line += f"  accuracy {percent(metrics['accuracy']):>5}"
        line += f"  discrepancy {number(metrics['subgroup_discrepancy'])}"
        line += f"  worst subgroup {percent(metrics['worst_subgroup_tpr']):>5}"
    return line


def _warn_if_collapsed(scores: Scores, labels: list[str], console: Console) -> None:
    share = scores.predicted.max() / scores.predicted.sum()
    # Where one label is nearly all of the data, a sound model predicts it nearly always.
    truth = scores.counts.count.sum(axis=0).reshape(len(labels), -1).sum(axis=1)
    true_share = truth[scores.predicted.argmax()] / truth.sum()
    if share >= _COLLAPSED_SHARE and 1 - share <= (1 - true_share) / 5:
        console.warn(
            f"The model has collapsed: {share:.0%} of its predictions are "
            f"'{labels[scores.predicted.argmax()]}'. It treats all clients alike, so its low "
            "discrepancy means nothing. Train for longer, change learning-rate, or weaken the method."
        )


def _explain(error: Exception, plan: Plan, round: int) -> str:
    if isinstance(error, ClientError):
        return f"Client {plan.task.clients[error.client]} failed in round {round}: {error}"
    if isinstance(error, RunError):
        return f"Round {round} failed: {error}"
    logging.getLogger(__name__).exception("The server failed")
    return f"The server failed in round {round}: {type(error).__name__}: {error}"
