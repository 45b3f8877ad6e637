"""One run from start to end: the round loop, with its checkpoints and its run folder."""

import logging
import tempfile
from pathlib import Path

from lipfed_flwr.api.run_result import Run
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError, file_trouble
from lipfed_flwr.core.messages import Nodes
from lipfed_flwr.methods.levelup.strategy import IMITATED_SHARE
from lipfed_flwr.server import notices
from lipfed_flwr.server.attendance import ClientError
from lipfed_flwr.server.plan import Plan, without_paths
from lipfed_flwr.server.rounds import RoundLoop, Scores
from lipfed_flwr.storage.checkpoints import Checkpoints
from lipfed_flwr.storage.client_state import ClientState
from lipfed_flwr.storage.recorder import Recorder
from lipfed_flwr.storage.resuming import check_can_go_on
from lipfed_flwr.storage.run_folder import CLIENT_STATE


def serve(nodes: Nodes, plan: Plan, console: Console) -> Run:
    """Train as planned. If that fails, the folder says why, and `RunError` is raised."""
    settings, task = plan.settings, plan.task
    console = console.for_one_run(plan.warnings)
    with (
        Recorder.opened(settings, task, plan.resumes, not nodes.is_simulated) as recorder,
        tempfile.TemporaryDirectory(prefix="lipfed-data-", ignore_cleanup_errors=True) as shared,
    ):
        if plan.resumes:  # again, now that no other run can come between
            check_can_go_on(settings)
        console.say(
            f"Training {settings.method} on {settings.dataset}: {len(task.clients)} clients, "
            f"{settings.model}, {settings.rounds} rounds, seed {settings.seed}"
        )
        if nodes.is_simulated:
            brief = RunDescription(run=recorder.run_id, settings=settings, task=task, shared=shared)
        else:
            brief = RunDescription(run=recorder.run_id, settings=without_paths(settings), task=task)
        try:
            _train(nodes, plan, brief, recorder, console)
        except Exception as error:  # a user's server rule can raise anything
            message = _explain(error, recorder.rounds_completed + 1)
            recorder.fail(message, console.warnings)
            _report(recorder.path, console)
            raise RunError(message) from error
        _report(recorder.path, console)
        return Run(recorder.path)


def _train(
    nodes: Nodes, plan: Plan, brief: RunDescription, recorder: Recorder, console: Console
) -> None:
    checkpoints, rounds = Checkpoints(recorder.path), plan.settings.rounds
    start, results = checkpoints.latest(console.warn) or (None, None)
    code = notices.code_in_use(plan.settings)
    loop = RoundLoop(nodes, plan, brief, console, start)
    if results and loop.round:
        console.say(f"Resuming after round {loop.round}")
        console.warnings = list(dict.fromkeys([*results["warnings"], *console.warnings]))
        notices.warn_about_new_code(results["code"], code, loop.round, console)
    elif start and start.round:
        console.say("This Strategy's state cannot be saved, so the run starts again from round 1.")
    recorder.begin(
        results if loop.round else None,
        notices.say_devices(loop, recorder.earlier_devices, console),
    )
    notices.say_what_is_shared(loop, nodes.is_simulated, console)

    def save() -> None:
        checkpoints.save(loop.progress, recorder.results(console.warnings) | {"code": code})

    if not loop.round:
        save()

    pace = notices.RoundProgress(rounds, plan.task.clients)

    def record(scores: Scores) -> None:
        recorder.record_scores(scores.round, scores.counts.metrics(), scores.missing)
        console.say(pace.line(scores.round, scores))

    for result in loop:
        pace.note(result)
        if result.earlier_scores:
            record(result.earlier_scores)
        recorder.add_round(result.round, result.seconds, result.logged, result.missing)
        save()
        recorder.write()
        if result.round % plan.settings.evaluate_every and result.round < rounds:
            console.say(pace.line(result.round))
    record(scores := loop.score())
    notices.warn_if_collapsed(scores, plan.task.labels, console)
    notices.warn_if_nothing_was_imitated(recorder.logged(IMITATED_SHARE), console)
    recorder.complete(loop.model, scores.counts, scores.spent, console.warnings)

    # What is left lets the run be given more rounds.
    checkpoints.keep_only(rounds)
    for client, turn in enumerate(loop.progress.last_turns.tolist()):
        ClientState(recorder.path / CLIENT_STATE / str(client)).keep_only(turn)


def _report(path: Path, console: Console) -> None:
    from lipfed_flwr.reporting.report import write_report  # slow to import

    try:
        write_report(Run(path))
    except Exception as error:  # the results are safe, and must not be lost to a picture
        console.warn(f"The report could not be written ({error}). Try `lipfed report {path}`.")


def _explain(error: Exception, round: int) -> str:
    if isinstance(error, ClientError | InputError):
        return str(error)
    if isinstance(error, RunError):
        return f"Round {round} failed: {error}"
    if isinstance(error, OSError) and error.errno:
        return f"The server {file_trouble(error)} The last checkpoint is unharmed."
    logging.getLogger(__name__).exception("The server failed")
    return f"The server failed in round {round}: {type(error).__name__}: {error}"
