"""Running the real client and round loop in the test's own process."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import numpy as np

from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.messages import Fault
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.engines.local import LocalEngine
from lipfed_flwr.server.plan import make_plans
from lipfed_flwr.server.rounds import RoundLoop

CHECKOUT = Path(__file__).parents[1]
QUIET = Console.for_user(quiet=True)
# A run of about a second, with clients of unequal size.
TINY = {
    "model": "logistic",
    "num_clients": 3,
    "partition": "dirichlet",
    "dirichlet_test": False,  # so that every subgroup is large enough to judge
    "rounds": 3,
    "local_epochs": 1,
    "batch_size": 512,
    "lipfed_warmup_rounds": 1,
    "device": "cpu",
}


class RecordingEngine(LocalEngine):
    """Keeps every request and response."""

    def __init__(self):
        super().__init__()
        self.traffic = []

    def answer(self, client, request):
        response = super().answer(client, request)
        if not isinstance(response, Fault):
            self.traffic.append((client, request, response))
        return response


def plan_for(**settings):
    return make_plans([resolve_settings(settings)], QUIET)[0]


def round_loop(out, nodes=None, **settings):
    plan = plan_for(out=out, **settings)
    run = RunDescription(run=secrets.token_hex(8), settings=plan.settings, task=plan.task)
    return RoundLoop(nodes or RecordingEngine(), plan, run, QUIET)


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


def examples(client, split, **settings):
    data = open_data(resolve_settings(settings), QUIET)
    return data.examples(data.task(), client, split)


def pixels(examples, epoch=None):
    return examples.tensor(np.arange(len(examples)), epoch)
