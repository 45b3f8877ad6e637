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
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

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
    with _driver(plans) as (events, log):
        if error := _next_outcome(events, console, log):  # that of Ray's start
            raise error
        for plan in plans:
            error = _next_outcome(events, console, log)
            if isinstance(error, WorkerDiedError):
                mark_failed(plan.settings.folder, str(error))
            append_log(plan.settings.folder, log.read())
            yield error
            if isinstance(error, WorkerDiedError):
                return


def _next_outcome(events: IO[str], console: Console, log: IO[str]) -> InputError | RunError | None:
    # A library may print as it is imported.
    for kind, text in (json.loads(line) for line in events if line.startswith('["')):
        if kind == "say":
            console.say(text)
        elif kind == "round":
            console.round_saved()
        else:
            return None if kind == "done" else _ERRORS[kind](text)
    end = "\n".join(Path(log.name).read_text(errors="replace").splitlines()[-8:])
    return WorkerDiedError(
        f"The simulation engine died. {OUT_OF_MEMORY_ADVICE} Its log ends:\n{end}"
    )


@contextmanager
def _driver(plans: Sequence[Plan]) -> Iterator[tuple[IO[str], IO[str]]]:
    """Start it, with a home for Ray and a folder for temporary data. Yield its events and its log."""
    base = "/tmp" if len(tempfile.gettempdir()) > _MAX_TEMP_PATH else None
    with temporary_folder(base) as home, temporary_folder() as data:
        save_for_workers((plan.settings.data for plan in plans), Path(data))
        sent = TypeAdapter(list[Plan]).dump_python(list(plans), mode="json")
        environment = engine_environment(Path(home), bool(plans[0].settings.ray_address))
        with (
            Path(home, LOG).open("a") as printed,
            Path(home, LOG).open(errors="replace") as log,
            subprocess.Popen(
                [sys.executable, "-P", "-m", "lipfed_flwr.engines.ray.driver"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=printed,
                env=environment | {"TMPDIR": data},
                text=True,
                start_new_session=True,  # Ctrl-C reaches only us, and we end the rest in order
            ) as driver,
        ):
            assert driver.stdin and driver.stdout
            try:
                job = json.dumps({"plans": sent, "scratch": [home, data]})
                print(job, file=driver.stdin, flush=True)
                yield driver.stdout, log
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
