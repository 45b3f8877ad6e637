"""A SuperLink and SuperNodes on one machine, started by the very commands of docs/deployment.md."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from experiments.common.paths import CHECKOUT
from lipfed_flwr.engines.ray.processes import end_process_tree

_GUIDE = (CHECKOUT / "docs/deployment.md").read_text("utf-8")
_BLOCKS = re.findall(r"^```bash\n(.*?)^```", _GUIDE, re.DOTALL | re.MULTILINE)
# The guide's blocks that run here, by their first words.
STEPS = {
    start: next(block for block in _BLOCKS if block.startswith(start))
    for start in (
        "openssl",
        "mkdir",
        "flower-superlink",
        "ssh-keygen",
        "flwr supernode",
        "flower-supernode",
        "flwr run",
    )
}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def config_text(values: dict[str, Any]) -> str:
    return " ".join(
        f"{k.replace('_', '-')}={json.dumps(v, default=str)}" for k, v in values.items()
    )


class LocalDeployment:
    """Each process writes to `log` in its own folder. All end with the `with` block."""

    def __init__(self, folder: Path, address: str = "127.0.0.1") -> None:
        self.folder, self.server = folder, folder / "server"
        self._address, self._port = address, free_port()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self.server.mkdir(parents=True)
        self._wait(self._start("server", STEPS["openssl"] + STEPS["mkdir"]))
        self._processes["server"] = link = self._start("server", STEPS["flower-superlink"])
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex((self._address, self._port)) == 0:
                    return self
            if link.poll() is not None:
                break
            time.sleep(0.2)
        self.kill("server")
        raise RuntimeError(f"The SuperLink did not start:\n{self.log('server')}")

    def __exit__(self, *error: object) -> None:
        for name in list(self._processes):
            self.kill(name)

    def add_site(self, name: str, is_registered: bool = True) -> Path:
        (site := self.folder / name).mkdir()
        shutil.copy(self.server / "ca.crt", site)
        self._wait(self._start(name, STEPS["ssh-keygen"]))
        if is_registered:
            self._wait(
                self._start("server", STEPS["flwr supernode"], PUBLIC_KEY=str(site / "node.pub"))
            )
        return site

    def start_node(
        self, name: str, config: dict[str, Any], prefix: Sequence[str] = (), restarts: bool = False
    ) -> subprocess.Popen[bytes]:
        """With `restarts` it keeps trying, as under the service file."""
        node = STEPS["flower-supernode"].strip()
        script = f"until {node}; do sleep 10; done" if restarts else node
        variables = {"NODE_CONFIG": config_text(config), "NODE_PORT": str(free_port())}
        self._processes[name] = self._start(name, script, prefix, **variables)
        return self._processes[name]

    def start_run(self, config: dict[str, Any], app: Path = CHECKOUT) -> subprocess.Popen[bytes]:
        (self.folder / "run").mkdir(exist_ok=True)
        script = 'cd "$APP" && ' + STEPS["flwr run"]
        home = str(self.server / ".flwr")
        variables = {"RUN_CONFIG": config_text(config), "APP": str(app), "FLWR_HOME": home}
        self._processes["run"] = self._start("run", script, **variables)
        return self._processes["run"]

    def kill(self, name: str) -> None:
        process = self._processes.pop(name)
        end_process_tree(process.pid)
        process.wait()

    def log(self, name: str) -> str:
        return (self.folder / name / "log").read_text(errors="replace")

    def _start(
        self, name: str, script: str, prefix: Sequence[str] = (), **variables: str
    ) -> subprocess.Popen[bytes]:
        home = self.folder / name
        environment = {key: value for key, value in os.environ.items() if "XDG_" not in key} | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(home),
            "FLWR_HOME": str(home / ".flwr"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "PYTHONUNBUFFERED": "1",
            "LINK": self._address,
            "PORT": str(self._port),
        }
        with (home / "log").open("a") as log:
            return subprocess.Popen(
                [*prefix, "bash", "-ec", script],
                cwd=home,
                env=environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _wait(self, process: subprocess.Popen[bytes]) -> None:
        if process.wait(120):
            raise RuntimeError(f"This failed, see the logs in {self.folder}: {process.args!r}")
