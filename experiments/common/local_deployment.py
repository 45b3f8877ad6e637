"""A server and its sites on one machine, set up by the very commands of docs/deployment.md.

As root, each has a network namespace of its own, on a bridge that leads nowhere else.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import tomli_w

from experiments.common.paths import CHECKOUT
from lipfed_flwr.deployment.start import free_port
from lipfed_flwr.engines.ray.processes import end_process_tree

_GUIDE = (CHECKOUT / "docs/deployment.md").read_text("utf-8")
_BLOCKS = re.findall(r"^```bash\n(.*?)\n^```", _GUIDE, re.DOTALL | re.MULTILINE)
STEPS = {
    name: next(block for block in _BLOCKS if block.startswith(first_words))
    for name, first_words in {
        "set up server": 'lipfed setup "$HOME',
        "start server": 'lipfed start "$HOME',
        "set up site": 'lipfed setup "$SITE',
        "point flwr": "export FLWR_HOME",
        "register": "flwr supernode register",
        "make roster": "cat $SUM_KEYS",
        "pin roster": 'lipfed setup "$SITE" --roster',
        "check": "lipfed check",
        "start node": 'lipfed start "$SITE',
        "start Flower's node": "flower-supernode",
        "run": "flwr run",
    }.items()
}
Process = subprocess.Popen[bytes]


def config_text(values: dict[str, Any]) -> str:
    return " ".join(
        f"{k.replace('_', '-')}={json.dumps(v, default=str)}" for k, v in values.items()
    )


def has_nginx() -> bool:
    return bool(shutil.which("nginx") or Path("/usr/sbin/nginx").exists())


def can_isolate() -> bool:
    probe = "ip link add lab type bridge && ip link add one type veth peer name two"
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    done = subprocess.run(["unshare", "--net", "sh", "-c", probe], capture_output=True)
    return done.returncode == 0


class LocalDeployment:
    """Each machine has a home folder, with its output in `log`. All ends with the `with` block."""

    def __init__(self, folder: Path, sites: Sequence[str]) -> None:
        self.folder, self.server, self._sites = folder, folder / "server/lab/server", sites
        self.is_isolated = can_isolate()
        self.host = "10.77.0.1" if self.is_isolated else "127.0.0.1"
        self.address, self.local_port = f"{self.host}:{free_port()}", free_port()
        self._processes: dict[str, Process] = {}
        self._namespaces: dict[str, int] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        try:
            for number, machine in enumerate(["server", *self._sites], start=1):
                (self.folder / machine).mkdir(parents=True)
                if self.is_isolated:
                    self._add_network(machine, number)
            set_up = f"{STEPS['set up server']} --local-port {self.local_port}"
            self.must("server", set_up, SITES=",".join(self._sites))
            self._processes["server"] = self._start("server", STEPS["start server"])
            self.wait_until(lambda: "The server is ready" in self.log("server"), "server")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for name in list(self._processes):
            self.kill(name)
        self._stack.close()

    def add_site(
        self,
        name: str,
        data: Path | None = None,
        study: dict[str, Any] | None = None,
        **node_config: Any,
    ) -> Path:
        """Hand a site its folder, and a copy of its data or else a config. Return the folder."""
        site = self.folder / name / "site"
        shutil.copytree(self.server.with_name(f"site-{name}"), site)
        if node_config:
            keys = {key.replace("_", "-"): value for key, value in node_config.items()}
            (site / "node.toml").write_text(tomli_w.dumps(keys))
        copy_of = shutil.copytree if data and data.is_dir() else shutil.copy
        copy = copy_of(data, site.parent / data.name) if data else ""
        self.must(name, STEPS["set up site"], DATA=copy, RUN_CONFIG=config_text(study or {}))
        return site

    def register(self, name: str) -> None:
        key = str(self.folder / name / "site/node.pub")
        self.must(
            "server", f"{STEPS['point flwr']}\n{STEPS['register']}", PUBLIC_KEY=key, NAME=name
        )

    def pin_roster(self, names: Sequence[str]) -> None:
        for name in names:
            shutil.copy(self.folder / name / "site/sum.pub", self.folder / f"server/{name}.pub")
        self.must("server", STEPS["make roster"], SUM_KEYS="*.pub")
        for name in names:
            self.must(name, STEPS["pin roster"], ROSTER=str(self.server.with_name("roster.toml")))

    def start_node(self, name: str, runs_bundles: bool = False) -> Process:
        step = STEPS["start Flower's node" if runs_bundles else "start node"]
        self._processes[name] = self._start(name, step, NODE_PORT=str(free_port()))
        return self._processes[name]

    def start_run(self, config: dict[str, Any], app: Path = CHECKOUT) -> Process:
        """Its output goes to `log("run")`."""
        (self.folder / "run").mkdir(exist_ok=True)
        script = f'{STEPS["point flwr"]}\ncd "$APP"\n{STEPS["run"]} >> "$LOG" 2>&1'
        variables = {"APP": str(app), "LOG": str(self.folder / "run/log")}
        run = self._start("server", script, RUN_CONFIG=config_text(config), **variables)
        self._processes["run"] = run
        return run

    def shell(self, machine: str, script: str, **variables: str) -> tuple[int, str]:
        """Return a script's exit code and output."""
        process = self._start(machine, script, subprocess.PIPE, **variables)
        try:
            output = process.communicate(timeout=240)[0].decode(errors="replace")
        finally:
            end_process_tree(process.pid)
        return process.returncode, output

    def must(self, machine: str, script: str, **variables: str) -> str:
        code, output = self.shell(machine, script, **variables)
        if code:
            raise RuntimeError(f"On {machine}, this failed: {script}\n{output}")
        return output

    def wait_until(self, is_done: Callable[[], bool], needs: str, seconds: float = 240) -> None:
        """Give up early if the process that it `needs` has ended."""
        deadline = time.monotonic() + seconds
        while not is_done():
            if self._processes[needs].poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Waited in vain for {needs}:\n{self.log(needs)}")
            time.sleep(0.05)

    def kill(self, name: str) -> None:
        process = self._processes.pop(name)
        end_process_tree(process.pid)
        process.wait()

    def log(self, name: str) -> str:
        return (self.folder / name / "log").read_text(errors="replace")

    def _add_network(self, machine: str, number: int) -> None:
        """A namespace has no name, and lasts as long as the process that holds it."""
        words = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._stack.enter_context(holder).stdout.readline()
        self._namespaces[machine] = holder.pid
        if machine == "server":
            self.must("server", "ip link add eth0 type bridge")
        else:
            cable = f"ip link add to{number} type veth peer name eth0 netns {holder.pid}"
            self.must("server", f"{cable}; ip link set to{number} master eth0 up")
        address = f"ip addr add 10.77.0.{number}/24 dev eth0"
        self.must(machine, f"ip link set lo up; {address}; ip link set eth0 up")

    def _start(self, machine: str, script: str, output: int = 0, **variables: str) -> Process:
        home, pid = self.folder / machine, self._namespaces.get(machine)
        inherited = {k: v for k, v in os.environ.items() if not re.search("(?i)^XDG_|_proxy$", k)}
        environment = inherited | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(home),
            "FLWR_HOME": str(home / ".flwr"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "PYTHONUNBUFFERED": "1",
            "ADDRESS": self.address,
            "SITE": str(home / "site"),
        }
        with (home / "log").open("a") as log:
            return subprocess.Popen(
                [*(["nsenter", f"--target={pid}", "--net"] if pid else []), "bash", "-ec", script],
                cwd=home,
                env=environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=output or log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
