"""`flwr run` in this checkout, with a worker per core, given settings as `lipfed run` takes them.

    python -m experiments.benchmarks.through_flwr --rounds=15 --out=FOLDER

It has a SuperLink of its own, whose start counts towards the time, and ends that afterwards.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

import psutil
from platformdirs import user_cache_path

from lipfed_flwr.deployment.start import free_port

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",
}


def as_entry(flag: str) -> str:
    name, _, value = flag.removeprefix("--").partition("=")
    try:
        tomllib.loads(entry := f"{name}={value}")
    except tomllib.TOMLDecodeError:
        entry = f'{name}="{value}"'
    return entry


def main(flags: list[str]) -> None:
    os.environ.setdefault("LIPFED_DATA_DIR", str(user_cache_path("lipfed-flwr")))
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Ray asks cloud metadata services where it runs, unless it finds this file at home.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        own = {
            "HOME": home,
            "FLWR_HOME": home,
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        }
        words = ["flwr", "run", str(Path(__file__).parents[2]), "--stream"]
        words += ["--federation-config", "num-supernodes=10 client-resources-num-cpus=1"]
        words += ["--run-config", " ".join(map(as_entry, flags))]
        try:
            subprocess.run(words, env=os.environ | OFFLINE | own, check=True)
        finally:
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    if process.environ().get("FLWR_HOME") == home:
                        process.kill()


if __name__ == "__main__":
    main(sys.argv[1:])
