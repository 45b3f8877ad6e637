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
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from lipfed_flwr.console import Console
from lipfed_flwr.errors import OUT_OF_MEMORY_ADVICE, InputError, RunError
from lipfed_flwr.results.folder import LOG, mark_failed, status_of
from lipfed_flwr.settings import Settings

_QUIET_AND_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, keeps Ray on loopback on Linux
    "RAY_worker_niceness": "0",  # by default Ray's workers starve beside any other load
    "RAY_COLOR_PREFIX": "0",
    "PYTHONUNBUFFERED": "1",
}
_MAX_TEMP_PATH = 20  # Ray's sockets lie deep inside, and a socket's path has at most 103 bytes


def launch(
    runs: Sequence[Settings],
    console: Console,
    on_checked: Callable[[], None] = lambda: None,
) -> list[str | None]:
    """Check all the runs, then simulate them in turn. Return each one's error, or None.

    `on_checked` is called between the two, before any run writes. Ray starts once, and again only
    after one of its processes has died.
    """
    errors: list[str | None] = []
    while len(errors) < len(runs):
        _launch_once(runs, errors, console, on_checked)
    return errors


def _launch_once(
    runs: Sequence[Settings],
    errors: list[str | None],
    console: Console,
    on_checked: Callable[[], None],
) -> None:
    """Start an engine for the runs that have no entry in `errors` yet, and add theirs."""
    done_before = len(errors)
    current: Path | None = None
    base = "/tmp" if len(tempfile.gettempdir()) > _MAX_TEMP_PATH and os.name == "posix" else None
    with tempfile.TemporaryDirectory(prefix="lf", dir=base, ignore_cleanup_errors=True) as scratch:
        log_path = Path(scratch, LOG)
        log_path.touch()
        events = _events(runs[done_before:], log_path)
        with log_path.open(errors="replace") as log, closing(events):
            for kind, value in events:
                if kind == "say":
                    console.say(value)
                elif kind == "refused":
                    raise InputError(value)
                elif kind == "checked" and not done_before:
                    on_checked()
                elif kind == "started":
                    if len(runs) > 1:
                        console.say(f"\nRun {len(errors) + 1} of {len(runs)}")
                    current = Path(str(runs[len(errors)].out))
                elif kind == "finished" and current:
                    if status_of(current) != "interrupted":  # else another run took the folder
                        _keep_log(current, log.read())
                    if value and len(runs) > 1:
                        console.say(f"Failed: {value}")
                    errors.append(value)
                    current = None
                elif kind == "done":
                    return
            text = log.read()

    last_words = "\n".join(text.splitlines()[-8:])
    message = f"The simulation engine died. {OUT_OF_MEMORY_ADVICE} Its log ends:\n{last_words}"
    if current:
        mark_failed(current, message)
        _keep_log(current, text)
        errors.append(message)
    elif len(errors) == done_before:
        raise RunError(message)


def _keep_log(folder: Path, text: str) -> None:
    with suppress(OSError), (folder / LOG).open("x", encoding="utf-8") as file:
        file.write(text)


def _events(runs: Sequence[Settings], log_path: Path) -> Generator[tuple[str, Any], None, None]:
    with (
        log_path.open("a") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "lipfed_flwr.federation.engine"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=engine_environment(log_path.parent),
            text=True,
            start_new_session=True,  # Ctrl-C reaches only us, and we end the rest in order
        ) as engine,
    ):
        assert engine.stdin and engine.stdout
        try:
            print(
                json.dumps([run.model_dump_json() for run in runs]), file=engine.stdin, flush=True
            )
            for line in engine.stdout:
                with suppress(ValueError, TypeError):  # a library may print as it is imported
                    kind, value = json.loads(line)
                    yield kind, value
                    if kind == "checked":
                        print("go", file=engine.stdin, flush=True)
        finally:
            end_process_tree(engine.pid)


def engine_environment(scratch: Path) -> dict[str, str]:
    # Without this file in its home, Ray asks cloud metadata services where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    # A user's model may load pretrained weights, which should not be fetched anew each run.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    model_caches = {"TORCH_HOME": str(cache / "torch"), "HF_HOME": str(cache / "huggingface")}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    folders = ("HOME", "USERPROFILE", "FLWR_HOME", "RAY_TMPDIR", "MPLCONFIGDIR")
    return (
        model_caches
        | inherited
        | _QUIET_AND_OFFLINE
        | dict.fromkeys(folders, str(scratch))
        | {"PYTHONPATH": os.pathsep.join(_import_path())}
    )


def _import_path() -> list[str]:
    """Return the caller's path, with its own folders last: a file there must not hide a library."""
    own = [os.path.abspath(sys.path[0]), os.getcwd()]
    package_root = str(Path(__file__).parents[2])
    paths = [os.path.abspath(path) for path in sys.path]
    libraries = [path for path in paths if path not in own or path == package_root]
    return list(dict.fromkeys([*libraries, package_root, *own]))


def end_process_tree(leader: int) -> None:
    """Kill a session's leader and all that it started, the leader last, and wait for them."""
    others: set[psutil.Process] = set()
    with suppress(psutil.Error):
        others.update(psutil.Process(leader).children(recursive=True))
    if os.name == "posix":  # orphans have lost their parent, but not their session
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != leader and os.getsid(process.pid) == leader:
                    others.add(process)
    for process in others:
        with suppress(psutil.Error):
            process.kill()
    with suppress(psutil.Error):
        psutil.Process(leader).kill()
    psutil.wait_procs(others, timeout=1)
