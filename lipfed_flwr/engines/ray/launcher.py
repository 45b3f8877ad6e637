"""Running simulations in a process of their own, out of sight and off the network.

Flower and Ray read their settings from the environment as they are imported, log a lot, call
outside services and write to the home folder. In a child process all of that can be set or
contained without touching the caller, which may be a notebook.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Outcomes
from lipfed_flwr.core.errors import OUT_OF_MEMORY_ADVICE, InputError, MachineError, RunError
from lipfed_flwr.core.files import temporary_folder
from lipfed_flwr.core.messages import WorkerDiedError
from lipfed_flwr.data.tables.frames import save_for_workers
from lipfed_flwr.engines.ray.processes import end_process_tree
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.storage.run_folder import LOG, append_log, mark_failed

_QUIET_AND_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # by default Ray's workers starve beside any other load
    "RAY_COLOR_PREFIX": "0",
    "PYTHONUNBUFFERED": "1",
}
_ERRORS: dict[str, type[InputError | RunError]] = {
    "refused": InputError,
    "failed": RunError,
    "machine": MachineError,
    "died": WorkerDiedError,
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, on Linux too
_MAX_TEMP_PATH = 20  # Ray's sockets lie deep inside, and a socket's path has at most 103 bytes


def simulate(plans: Sequence[Plan], console: Console) -> Outcomes:
    """Train the runs in turn, and yield each one's error, or None.

    Ray starts once, and again only after one of its processes has died. The run that was hit then
    goes on from its checkpoint.
    """
    left, deaths = list(plans), 0
    while left:
        with closing(_launch(tuple(left), console)) as outcomes:
            for error in outcomes:
                retries = left[0].settings.retries
                if isinstance(error, WorkerDiedError) and deaths < retries:
                    left[0], deaths = replace(left[0], resumes=True), deaths + 1
                    cause = str(error).splitlines()[0].removesuffix(" Its log ends:")
                    console.say(f"{cause}\nStarting the engine again ({deaths} of {retries}).")
                else:
                    left, deaths = left[1:], 0
                    yield error


def _launch(plans: Sequence[Plan], console: Console) -> Outcomes:
    """Yield the runs' outcomes, until all have ended or a process has died."""
    folders, current, has_started = (plan.settings.folder for plan in plans), None, False
    with _scratch_folders() as scratch:
        save_for_workers((plan.settings.data for plan in plans), Path(scratch[1]))
        log_path = Path(scratch[0], LOG)
        log_path.touch()
        with log_path.open(errors="replace") as log, closing(_events(plans, scratch)) as events:
            for kind, text in events:
                if kind == "say":
                    console.say(text)
                elif kind == "round":
                    console.round_saved()
                elif kind == "started":
                    current, has_started = next(folders), True
                elif kind == "done":
                    return
                elif current is None:  # Ray could not start
                    raise InputError(text)
                else:
                    append_log(current, log.read())
                    current = None
                    yield _ERRORS[kind](text) if text else None
            text = log.read()

    last_lines = "\n".join(text.splitlines()[-8:])
    message = f"The simulation engine died. {OUT_OF_MEMORY_ADVICE} Its log ends:\n{last_lines}"
    if not has_started:
        raise MachineError(message)
    if current:
        mark_failed(current, message)
        append_log(current, text)
        yield WorkerDiedError(message)


@contextmanager
def _scratch_folders() -> Iterator[tuple[str, str]]:
    """Yield a home for Ray, whose path is short, and a folder for temporary data."""
    base = "/tmp" if len(tempfile.gettempdir()) > _MAX_TEMP_PATH and os.name == "posix" else None
    with temporary_folder(base) as home, temporary_folder() as data:
        yield home, data


def _events(plans: Sequence[Plan], scratch: tuple[str, str]) -> Generator[list[str], None, None]:
    job = {
        "plans": TypeAdapter(list[Plan]).dump_python(list(plans), mode="json"),
        "scratch": scratch,
    }
    environment = engine_environment(Path(scratch[0]), bool(plans[0].settings.ray_address))
    with (
        Path(scratch[0], LOG).open("a") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "lipfed_flwr.engines.ray.driver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment | {"TMPDIR": scratch[1]},
            text=True,
            start_new_session=True,  # Ctrl-C reaches only us, and we end the rest in order
        ) as driver,
    ):
        assert driver.stdin and driver.stdout
        try:
            print(json.dumps(job), file=driver.stdin, flush=True)
            # A library may print as it is imported.
            yield from (json.loads(line) for line in driver.stdout if line.startswith('["'))
        finally:
            end_process_tree(driver.pid)


def engine_environment(scratch: Path, joins_cluster: bool = False) -> dict[str, str]:
    """Return the driver's environment. `scratch` becomes the home of Flower and of Ray's daemons."""
    # Without this file in its home, Ray asks cloud metadata services where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    own = {} if joins_cluster else _LOOPBACK_ONLY | {"RAY_TMPDIR": str(scratch)}
    paths = {"FLWR_HOME": str(scratch), "PYTHONPATH": os.pathsep.join(_import_path())}
    return dict(os.environ) | own | _QUIET_AND_OFFLINE | paths


def _import_path() -> list[str]:
    """Return the caller's path, with its own folders last: a file there must not hide a library."""
    own = [os.path.abspath(sys.path[0]), os.getcwd()]
    package_root = str(Path(__file__).parents[3])
    paths = [os.path.abspath(path) for path in sys.path]
    libraries = [path for path in paths if path not in own or path == package_root]
    return list(dict.fromkeys([*libraries, package_root, *own]))
