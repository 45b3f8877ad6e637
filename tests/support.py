"""Running the real client and round loop in the test's own process."""

import os
import secrets
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from flwr.common import EvaluateIns, FitIns, GetPropertiesIns

from lipfed_flwr.client.node_config import Node
from lipfed_flwr.client.numpy_client import SubgroupClient
from lipfed_flwr.client_app import described
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.core.messages import Cause, Fault
from lipfed_flwr.server.plan import make_plans
from lipfed_flwr.server.rounds import RoundLoop
from lipfed_flwr.server.serve import serve

CHECKOUT = Path(__file__).parents[1]
QUIET = Console.for_user(quiet=True)
# A run of about a second, with clients of unequal size.
TINY = {
    "model": "logistic",
    "num_clients": 3,
    "partition": "dirichlet",
    "rounds": 3,
    "local_epochs": 1,
    "batch_size": 512,
    "lipfed_warmup_rounds": 1,
    "device": "cpu",
}


class LocalNodes:
    """Calls each client directly, and keeps every request and reply."""

    is_simulated = True

    def __init__(self):
        self.traffic = []

    def proxy(self, client):
        return SimpleNamespace(cid=str(client))

    def wait_for(self, clients, seconds):
        pass

    def ask(self, requests, seconds):
        for client, request in sorted(requests.items()):
            yield client, self.answer(client, request)

    def answer(self, client, request):
        calls = {GetPropertiesIns: "get_properties", FitIns: "fit", EvaluateIns: "evaluate"}
        try:
            reply = getattr(SubgroupClient(Node(None)).to_client(), calls[type(request)])(request)
        except (InputError, RunError, OSError) as error:
            return Fault(Cause.RAISED, described(error).reason)
        self.traffic.append((client, request, reply))
        return reply


def launch_here(runs, console, on_checked=lambda: None, resumes=False, nodes=None):
    plans = make_plans(runs, console, resumes)
    on_checked()
    errors = []
    for plan in plans:
        try:
            serve(nodes or LocalNodes(), plan, console)
            errors.append(None)
        except (InputError, RunError) as error:
            errors.append(str(error))
    return errors


def plan_for(**settings):
    return make_plans([resolve_settings(settings)], QUIET)[0]


def round_loop(out, nodes=None, **settings):
    plan = plan_for(out=out, **settings)
    brief = RunDescription(run=secrets.token_hex(8), settings=plan.settings, task=plan.task)
    return RoundLoop(nodes or LocalNodes(), plan, brief, QUIET)


def final_model(out, **settings):
    return list(round_loop(out, **{"evaluate_every": 1000} | settings))[-1].model


def same_bits(a, b):
    return a.keys() == b.keys() and all(a[name].tobytes() == b[name].tobytes() for name in a)


def model_bytes(folder):
    return (folder / "model.safetensors").read_bytes()


def contents(folder):
    return {
        p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and not p.name.endswith(".lock")
    }


def distance(a, b):
    return max(np.abs(a[name].astype(float) - b[name]).max() for name in a)


def flags(settings):
    return [
        word for name, v in settings.items() for word in (f"--{name.replace('_', '-')}", str(v))
    ]


def command(*words, cwd, timeout=280, env=None):
    """Run a program as a user would, with this environment's scripts on the PATH."""
    env = dict(os.environ if env is None else env)
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", "")])
    return subprocess.run(
        [str(word) for word in words],
        cwd=cwd,
        env=env,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
