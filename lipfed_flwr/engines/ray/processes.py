"""Ending a process and all that it started. As a program, it ends its own and removes folders."""

import os
import shutil
import sys
from contextlib import suppress
from typing import NoReturn

import psutil


def end_process_tree(leader: int) -> None:
    """Kill a session's leader and all that it started, and wait for them."""
    others = _started_by(leader)
    with suppress(psutil.Error):  # first, so that it cannot take the others' end for a failure
        psutil.Process(leader).kill()
    _kill(others | _started_by(leader))


def end_this_session(folders: list[str]) -> NoReturn:
    """Become the program below. That stops every thread at once, before any can write again."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, *folders])


def _started_by(leader: int) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    with suppress(psutil.Error):
        found.update(psutil.Process(leader).children(recursive=True))
    for process in psutil.process_iter():  # orphans have lost their parent, but not their session
        with suppress(OSError):
            if process.pid != leader and os.getsid(process.pid) == leader:
                found.add(process)
    return found


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=0.3)


if __name__ == "__main__":
    for _ in range(2):  # Ray may start a process in between
        _kill(_started_by(os.getpid()))
    for folder in sys.argv[1:]:
        shutil.rmtree(folder, ignore_errors=True)
