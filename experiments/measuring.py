"""Running a command while watching the time and memory of all its processes."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

RESULTS = Path(__file__).with_name("results")
LIPFED = [sys.executable, "-m", "lipfed_flwr"]


def watch(command: list[str]) -> list[tuple[float, float]]:
    """Return (seconds, GB) samples until the command ends. Shared memory counts once (PSS)."""
    start, samples = time.monotonic(), []
    with psutil.Popen(command) as process:
        while process.poll() is None:
            total = 0
            with suppress(psutil.NoSuchProcess):
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        total += member.memory_full_info().pss
            samples.append((time.monotonic() - start, total / 1e9))
            with suppress(psutil.TimeoutExpired):
                process.wait(2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return [*samples, (time.monotonic() - start, 0)]
