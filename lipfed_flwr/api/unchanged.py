"""Checking that stored runs had today's data and code, before their results meet new ones."""

from collections.abc import Sequence

from lipfed_flwr.client.workspace import fingerprint
from lipfed_flwr.config.checksums import changed_code, code_checksums
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.storage.checkpoints import ClientState
from lipfed_flwr.storage.resuming import DATA_PATHS
from lipfed_flwr.storage.run_folder import CLIENT_STATE, MODEL, SETTINGS, read_summary, stored_task
from lipfed_flwr.storage.settings_file import read_settings_file


def has_moved(run: Settings) -> bool:
    """Tell whether a stored run is given its data at another path than it had."""
    if not stored_task(run.folder):
        return False
    stored = read_settings_file(run.folder / SETTINGS)
    return any(stored[name] != (getattr(run, name) or "auto") for name in DATA_PATHS)


def check_same_data(
    runs: Sequence[Settings], console: Console, data: FederatedData | None = None
) -> None:
    """Read the data as one of these stored runs did, and compare it with that run's checksums."""
    started = [run for run in runs if stored_task(run.folder)]
    run = max(started, key=lambda run: (run.folder / CLIENT_STATE).exists(), default=None)
    if run is None or (task := stored_task(run.folder)) is None:
        return
    data = data or open_data(run, Console.for_user(quiet=True))
    stored = [
        ClientState(run.folder / CLIENT_STATE / str(k)).fingerprint
        for k in range(len(task.clients))
    ]
    if data.resumed_task(task) != task or any(
        checksum != fingerprint((data.examples(task, k, s) for s in ("train", "evaluate")), task)
        for k, checksum in enumerate(stored)
        if checksum
    ):
        raise InputError(
            f"The data has changed since the run in {run.folder} began: {run.data or run.dataset} "
            "now gives other examples. Restore the data, or start again with a new out."
        )
    if not any(stored) and (run.folder / MODEL).exists():
        console.warn(
            f"{run.folder / CLIENT_STATE} is gone, so a change in the data would go unseen."
        )


def check_same_code(runs: Sequence[Settings]) -> None:
    """Compare the user's methods and models with what these stored runs were trained with."""
    for run in runs:
        if ":" not in run.method + run.model or not stored_task(run.folder):
            continue
        before = read_summary(run.folder)["code"]
        if changed := changed_code(before, code_checksums([run.model, *run.method.split("+")])):
            raise InputError(
                f"The code of {listing(changed)} has changed since the run in {run.folder}, so new "
                "runs could not be compared with it. Restore the code, or start again with a new out."
            )
