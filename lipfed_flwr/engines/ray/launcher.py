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
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from lipfed_flwr.config.resolve import require_data
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import OUT_OF_MEMORY_ADVICE, InputError, RunError
from lipfed_flwr.engines.ray.processes import end_process_tree
from lipfed_flwr.storage.run_folder import LOG, SUMMARY, mark_failed

_QUIET_AND_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # by default Ray's workers starve beside any other load
    "RAY_COLOR_PREFIX": "0",
    "PYTHONUNBUFFERED": "1",
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, on Linux too
_MAX_TEMP_PATH = 20  # Ray's sockets lie deep inside, and a socket's path has at most 103 bytes


def launch(
    runs: Sequence[Settings],
    console: Console,
    on_checked: Callable[[], None] = lambda: None,
    resumes: bool = False,
) -> list[str | None]:
    """Check all the runs, then simulate them in turn. Return each one's error, or None.

    `on_checked` is called between the two, before any run writes. Ray starts once, and again only
    after one of its processes has died. The run then goes on from its checkpoint.
    """
    for settings in runs:
        require_data(settings)
    errors: list[str | None] = []
    deaths: Counter[int] = Counter()
    while len(errors) < len(runs):
        death = _launch_once(runs, errors, console, on_checked, resumes)
        on_checked, resumes = lambda: None, True
        if death:
            deaths[len(errors)] += 1
            tries, retries = deaths[len(errors)], runs[len(errors)].retries
            if tries > retries:
                errors.append(death)
            else:
                cause = death.splitlines()[0].removesuffix(" Its log ends:")
                console.say(f"{cause}\nStarting the engine again ({tries} of {retries}).")
    return errors


def _launch_once(
    runs: Sequence[Settings],
    errors: list[str | None],
    console: Console,
    on_checked: Callable[[], None],
    resumes: bool,
) -> str | None:
    """Add to `errors` for the runs that it lacks. If a process dies during one, say so and stop."""
    done_before = len(errors)
    current: Path | None = None
    with _scratch_folders() as scratch:
        log_path = Path(scratch[0], LOG)
        log_path.touch()
        events = _events(runs[done_before:], resumes, scratch, log_path)
        with log_path.open(errors="replace") as log, closing(events):
            for kind, value in events:
                if kind == "say":
                    console.say(value)
                elif kind == "refused" or (kind == "turned-away" and len(runs) == 1):
                    raise InputError(value)
                elif kind == "checked":
                    on_checked()
                elif kind == "started":
                    if len(runs) > 1:
                        console.say(f"\nRun {len(errors) + 1} of {len(runs)}")
                    current = Path(str(runs[len(errors)].out))
                elif kind == "worker-died" and current:
                    _keep_log(current, log.read())
                    return str(value)
                elif kind in ("finished", "turned-away") and current:
                    if kind == "finished":
                        _keep_log(current, log.read())
                    if value and len(runs) > 1:
                        console.say(f"Failed: {value}")
                    errors.append(value)
                    current = None
                elif kind == "done":
                    return None
            text = log.read()

    last_words = "\n".join(text.splitlines()[-8:])
    message = f"The simulation engine died. {OUT_OF_MEMORY_ADVICE} Its log ends:\n{last_words}"
    if current:
        mark_failed(current, message)
        _keep_log(current, text)
        return message
    if len(errors) == done_before:
        raise RunError(message)
    return None


@contextmanager
def _scratch_folders() -> Iterator[tuple[str, str]]:
    """Yield a home for Ray, whose path is short, and a folder for temporary data."""
    base = "/tmp" if len(tempfile.gettempdir()) > _MAX_TEMP_PATH and os.name == "posix" else None
    with (
        tempfile.TemporaryDirectory(prefix="lf", dir=base, ignore_cleanup_errors=True) as home,
        tempfile.TemporaryDirectory(prefix="lipfed-", ignore_cleanup_errors=True) as data,
    ):
        yield home, data


def _keep_log(folder: Path, text: str) -> None:
    if (folder / SUMMARY).exists():
        with suppress(OSError), (folder / LOG).open("a", encoding="utf-8") as file:
            file.write(text)


def _events(
    runs: Sequence[Settings], resumes: bool, scratch: tuple[str, str], log_path: Path
) -> Generator[tuple[str, Any], None, None]:
    job = {"runs": [run.model_dump_json() for run in runs], "resumes": resumes, "scratch": scratch}
    environment = engine_environment(Path(scratch[0]), bool(runs[0].ray_address))
    with (
        log_path.open("a") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "lipfed_flwr.engines.ray.driver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment | {"TMPDIR": scratch[1]},
            text=True,
            start_new_session=True,  # Ctrl-C reaches only us, and we end the rest in order
        ) as engine,
    ):
        assert engine.stdin and engine.stdout
        try:
            print(json.dumps(job), file=engine.stdin, flush=True)
            for line in engine.stdout:
                try:
                    kind, value = json.loads(line)
                except (ValueError, TypeError):  # a library may print as it is imported
                    continue
                yield kind, value
                if kind == "checked":
                    print("go", file=engine.stdin, flush=True)
        finally:
            end_process_tree(engine.pid)


def engine_environment(scratch: Path, joins_cluster: bool = False) -> dict[str, str]:
    # Without this file in its home, Ray asks cloud metadata services where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    # A user's model may load pretrained weights, which should not be fetched anew each run.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    model_caches = {"TORCH_HOME": str(cache / "torch"), "HF_HOME": str(cache / "huggingface")}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    folders = ["HOME", "USERPROFILE", "FLWR_HOME", "MPLCONFIGDIR"]
    if joins_cluster:  # its token, if it has one, lies in the real home
        inherited.setdefault("RAY_AUTH_TOKEN_PATH", str(Path.home() / ".ray" / "auth_token"))
    else:
        inherited |= _LOOPBACK_ONLY | {"RAY_TMPDIR": str(scratch)}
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
    package_root = str(Path(__file__).parents[3])
    paths = [os.path.abspath(path) for path in sys.path]
    libraries = [path for path in paths if path not in own or path == package_root]
    return list(dict.fromkeys([*libraries, package_root, *own]))
