"""One run from start to end: the round loop, with its checkpoints and its run folder."""

import logging
import shutil
from collections import defaultdict
from dataclasses import replace
from functools import partial

from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Engine
from lipfed_flwr.core.errors import InputError, MachineError, RunError, file_trouble, listing
from lipfed_flwr.core.files import temporary_folder
from lipfed_flwr.core.messages import WorkerDiedError
from lipfed_flwr.methods.composition import has_site_models, load_parts, sharing_of
from lipfed_flwr.methods.exact.strategy import warnings_of
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.privacy.budget import privacy_summary
from lipfed_flwr.server import notices
from lipfed_flwr.server.attendance import ClientError, ClientMachineError
from lipfed_flwr.server.plan import Plan, without_paths
from lipfed_flwr.server.rounds import RoundLoop, Scores
from lipfed_flwr.server.stacking import StackingEngine
from lipfed_flwr.storage.checkpoints import Checkpoints, ClientState
from lipfed_flwr.storage.recorder import Recorder
from lipfed_flwr.storage.resuming import check_can_go_on, is_complete
from lipfed_flwr.storage.run_folder import CLIENT_STATE, HELD_OUT, HELD_OUT_COUNTS, read_summary
from lipfed_flwr.storage.stored_run import read_tally


def serve(engine: Engine, plan: Plan, console: Console) -> None:
    """Train as planned. If that fails, the folder says why, and `RunError` is raised."""
    settings, task = plan.settings, plan.task
    console = console.for_one_run(plan.problems)
    is_deployed = not engine.is_simulated
    privacy = partial(privacy_summary, settings, task.clients, is_deployed)
    with (
        Recorder.opened(settings, task, plan.resumes, is_deployed, privacy) as recorder,
        temporary_folder() as scratch,
        notices.tracking(settings) as track,
    ):
        if plan.resumes:  # again, now that no other run can come between
            check_can_go_on(settings)
        rounds = f"up to {settings.rounds}" if is_exact(settings.method) else settings.rounds
        console.say(
            f"Training {settings.method} on {settings.dataset}: {len(task.clients)} clients, "
            f"{settings.model}, {rounds} rounds, seed {settings.seed}"
        )
        if task.held_out:
            console.say(f"Held out: {listing(task.held_out, most=12)}")
        task = task.model_copy(update={"turns": []})  # each is a run of its own to the sites
        if engine.is_simulated:
            shared = scratch if engine.has_workers else None
            run = RunDescription(run=recorder.run_id, settings=settings, task=task, shared=shared)
        else:
            run = RunDescription(run=recorder.run_id, settings=without_paths(settings), task=task)
        try:
            _train(engine, plan, run, recorder, console, track)
        except Exception as error:  # a user's server rule can raise anything
            message = _explain(error, len(recorder.rounds) + 1)
            recorder.fail(message, console.problems)
            is_machine = isinstance(error, MachineError) or getattr(error, "errno", None)
            raise (MachineError if is_machine else RunError)(message) from error


def _train(
    engine: Engine,
    plan: Plan,
    run: RunDescription,
    recorder: Recorder,
    console: Console,
    track: notices.Track,
) -> None:
    settings, task, checkpoints = plan.settings, plan.task, Checkpoints(recorder.path)
    start, results = checkpoints.latest(console.warn) or (None, None)
    clients = StackingEngine(engine, plan) if engine.is_simulated else engine
    loop = RoundLoop(clients, plan, run, console, start)
    if results:  # among them may be one about the first model, which is given only at the start
        earlier = results["problems"]
        console.problems = [*earlier, *(p for p in console.problems if p not in earlier)]
    if results and loop.round:
        console.say(f"Resuming after round {loop.round}")
        notices.warn_about_new_code(results["code"], plan.code, loop.round, console)
    elif start and start.round:
        console.say("This Strategy's state cannot be saved, so the run starts again from round 1.")
    recorder.begin(
        results if loop.round else None,
        notices.say_devices(loop, recorder.earlier_devices, console),
        plan.code,
    )
    notices.say_what_is_shared(loop, engine.is_simulated, console)

    def save() -> None:
        checkpoints.save(loop.progress, recorder.results(console.problems) | {"code": plan.code})

    if not loop.round:
        save()

    progress = notices.RoundProgress(settings.rounds, task.clients, bool(loop.runner.exact))

    def record(scores: Scores) -> None:
        recorder.record_scores(scores.round, scores.metrics, scores.missing)
        if settings.is_tested:
            console.say(progress.line(scores.round, scores))

    for result in loop:
        progress.note(result)
        if result.earlier_scores:
            record(result.earlier_scores)
        recorder.add_round(result.round, result.seconds, result.logged, result.missing)
        save()
        recorder.write(console.problems)
        track(recorder.rounds[:-1])  # the last is scored in the next round
        console.round_saved()
        is_skipped = result.round % settings.evaluate_every and result.round < settings.rounds
        if is_skipped or not settings.is_tested:
            console.say(progress.line(result.round))
    last = loop.progress
    if last_scores := loop.go_back_to_best():
        record(last_scores)
    if settings.patience:
        console.say(f"Keeping the model of round {loop.round}, with the lowest validation loss")
        recorder.record_round_kept(loop.round)
    scores, threshold = loop.close()
    record(scores)
    if settings.is_tested:
        notices.warn_if_collapsed(scores, task.labels, console)
    for part in load_parts(settings.method):
        if warning := part._warning_after(recorder.rounds):
            console.warn(warning)
    if exact := loop.runner.exact:
        console.warn(*warnings_of(facts := exact.facts(loop.model)))
    if has_site_models(settings.method) or settings.threshold is not None:
        recorder.record_decisions(threshold, scores.sites)
    model = None if sharing_of(settings.method) == "nothing" else loop.whole_model
    track(recorder.rounds)
    apart = _hold_out_each(engine, plan, console) if task.turns else loop.score_held_out(threshold)
    if exact:
        recorder.record_fit(facts, exact.coefficients())
    recorder.complete(model, scores.evidence.received, apart, scores.spent, console.problems)

    # What is left lets the run be given more rounds.
    checkpoints.keep_only(last.round)
    for client, turns in enumerate(zip(last.last_turns, loop.progress.last_turns, strict=True)):
        state = ClientState(recorder.path / CLIENT_STATE / str(client))
        state.keep_only(*map(int, turns))
        shutil.rmtree(state.closing.folder, ignore_errors=True)


def _hold_out_each(engine: Engine, plan: Plan, console: Console) -> Tally:
    """Train once more without each site, unless that is done, and join the held-out sites' counts."""
    tallies, warned = {}, defaultdict(list)
    for place, task in enumerate(plan.task.turns):
        [site], path = task.held_out, plan.settings.folder / HELD_OUT / str(place)
        settings = plan.settings.changed(hold_out_sites=[site], out=str(path), tracker="none")
        if not is_complete(settings):
            console.say(f"Training without {site}: {place + 1} of {len(plan.task.turns)}")
            turn = replace(plan, settings=settings, task=task, problems=[], resumes=path.exists())
            quieter = console.with_progress_only() if engine.is_simulated else console
            try:
                serve(engine, turn, quieter)
            except RunError as error:
                if isinstance(error.__cause__, WorkerDiedError):  # the engine starts again for it
                    raise error.__cause__ from None
                kind = ClientMachineError if isinstance(error, MachineError) else ClientError
                raise kind(f"In the turn without site {site}: {error}") from error
        tallies[place] = read_tally(path / HELD_OUT_COUNTS)
        for text in set(read_summary(path)["warnings"]) - set(console.warnings):
            warned[text].append(site)
    console.warn(*sorted(f"Without {listing(sites)}: {text}" for text, sites in warned.items()))
    return Tally.of_clients(tallies, len(tallies))


def _explain(error: Exception, round: int) -> str:
    if isinstance(error, ClientError | InputError):
        return str(error)
    if isinstance(error, RunError):
        return f"Round {round} failed: {error}"
    if isinstance(error, OSError) and error.errno:
        return f"The server {file_trouble(error)} The last checkpoint is intact."
    logging.getLogger(__name__).exception("The server failed")
    return f"The server failed in round {round}: {type(error).__name__}: {error}"
