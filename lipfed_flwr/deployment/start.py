"""Running a folder of a deployment: the SuperLink behind its proxy, or a site's node."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lipfed_flwr.client.node_config import package_version
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.deployment import folders, keys
from lipfed_flwr.deployment.templates import PROGRAMS, STATUS_FILE, status_config

_SUPERNODE = sys.executable, "-P", "-m", "lipfed_flwr.engines.flower.prompt_supernode"
_SECONDS_BETWEEN_TRIES = 15
_SET_SIGNAL_AT_PARENTS_DEATH = 1  # prctl's PR_SET_PDEATHSIG


def start(folder: Path, console: Console) -> None:
    """Run until interrupted."""
    link = folders.read_link(folder)
    if sys.platform != "linux":
        raise InputError("`lipfed start` needs Linux.")
    os.chdir(folder)
    os.umask(0o077)  # the state, the logs and the SuperLink's database tell of patients
    # Flower's programs start each other by name, and talk over loopback.
    os.environ["PATH"] = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", ""), "/usr/sbin"])
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = f"{direct},127.0.0.1" if direct else "127.0.0.1"
    os.environ["FLWR_HOME"] = str(folder / ".flwr")
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"`lipfed start` is already running on {folder}.") from None
    with lock:
        if link.local_port:
            _run_server(folder, link.address, link.local_port, console)
        else:
            _run_node(folder, link.address, console)


def _run_server(folder: Path, address: str, port: int, console: Console) -> None:
    if not shutil.which("nginx"):
        raise InputError("The server needs nginx. On Debian, run: apt install nginx-light")
    if _is_open(port):  # or the proxy would lead the sites to whatever that is
        raise InputError(f"Another program has the SuperLink's port, 127.0.0.1:{port}. End it.")
    keys.read_key(folder / folders.SERVER_KEY)
    (status := folder / STATUS_FILE).parent.mkdir(exist_ok=True)
    status.write_text(status_config(package_version()))
    os.environ["LIPFED_SERVER_FOLDER"] = str(folder)  # tells a run which sites to expect
    superlink = (
        f"flower-superlink --host 127.0.0.1 --port {port} --database state.db "
        "--enable-supernode-auth --disable-runtime-dependency-installation "
        f"--ssl-ca-certfile {folders.AUTHORITY} --ssl-certfile {folders.CERTIFICATE} "
        f"--ssl-keyfile {folders.SERVER_KEY}"
    )
    with _running(superlink) as link, _running(f"nginx -p . -c {folders.PROXY}") as proxy:
        is_ready = False
        while link.poll() is None and proxy.poll() is None:
            if not is_ready and (is_ready := _is_open(port)):
                console.say(f"The server is ready for sites at {address}.")
            time.sleep(0.5)
        ended = "nginx" if link.poll() is None else "The SuperLink"
    raise RunError(f"{ended} has ended. Its last lines above say why.")


def _run_node(folder: Path, address: str, console: Console) -> None:
    # These import Flower.
    from lipfed_flwr.deployment.checks import check_connection
    from lipfed_flwr.engines.flower.supernode import answer_requests

    config = folders.read_node_config(folder)
    keys.read_key(folder / folders.NODE_KEY)
    console.say(f"Site {config.name} runs lipfed-flwr {package_version()}, and no code of a run's.")
    while True:
        if check_connection(folder, console):
            flags = (
                f"--superlink {address} --root-certificates {folders.AUTHORITY} "
                f"--auth-supernode-private-key {folders.NODE_KEY} --node-config {folders.NODE} "
                f"--isolation process --host 127.0.0.1 --port {(port := free_port())}"
            )
            with _running(flags, *_SUPERNODE) as node:
                allowed = split_list(config.allow_code)
                answer_requests(f"127.0.0.1:{port}", allowed, lambda: node.poll() is None)
            console.say("The SuperNode has ended. After a crash it is turned away for a minute.")
        console.say(f"Trying again in {_SECONDS_BETWEEN_TRIES} s.")
        time.sleep(_SECONDS_BETWEEN_TRIES)


@contextmanager
def _running(words: str, *program: str) -> Iterator[subprocess.Popen[bytes]]:
    """The program ends with the block, and also if this process is killed."""
    prctl = ctypes.CDLL(None).prctl
    command = [*program, *words.split()]
    process = subprocess.Popen(
        command, preexec_fn=lambda: prctl(_SET_SIGNAL_AT_PARENTS_DEATH, int(signal.SIGTERM))
    )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        process.kill()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
