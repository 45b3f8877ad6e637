"""A few numbers that tie a result row to what the code did when it made that row.

They come from a miniature of the experiment: its own data, model and method, for four rounds on a
few hundred examples a client. A change that alters results moves them, and a tidier wording of the
same code does not. Nor do another CPU's last bits, which a run this short has not yet magnified.
"""

import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.data.survey import Survey
from lipfed_flwr.data.views import Subset
from lipfed_flwr.engines import local
from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.server.first_model import first_model
from lipfed_flwr.server.plan import make_plans

_MINIATURE = {"seed": 0, "rounds": 4, "local_epochs": 1, "evaluate_every": 4, "adapt_steps": 4}
_MINIATURE |= {"device": "cpu", "parallel_clients": 1}
_EXAMPLES = {"train": 300, "evaluate": 30}
_TOLERANCE = 1e-3


def signature_of(settings: Mapping[str, Any]) -> str:
    """Return a checksum of what the miniature leaves out, and where training took the weights."""
    full, quiet = resolve_settings(settings), Console.for_user(quiet=True)
    with tempfile.TemporaryDirectory() as folder:
        [plan] = make_plans([resolve_settings({**settings, **_MINIATURE, "out": folder})], quiet)
        assert plan.data
        [error] = local.simulate([replace(plan, data=_FewExamples(plan.data))], quiet)
        if error:
            raise error
        files = [
            *Path(folder).glob("model.safetensors"),
            *sorted(Path(folder).glob("site-models/*")),
        ]
        first = first_model(plan.settings, plan.task)
        steps = [a - first.get(n, 0) for f in files for n, a in sorted(load_file(f).items())]
    moved = np.concatenate([step.ravel() for step in steps], dtype=np.float64)
    directions = (np.random.default_rng(seed).choice([-1, 1], len(moved)) for seed in range(3))
    numbers = [np.linalg.norm(moved), *(moved @ direction for direction in directions)]
    return " ".join([_checksum(full), *(f"{number:.5g}" for number in numbers)])


def are_alike(stored: str, current: str) -> bool:
    (old_checksum, *old), (checksum, *new) = stored.split(" "), current.split(" ")
    if old_checksum != checksum:
        return False
    differences = np.array(old, dtype=float) - np.array(new, dtype=float)
    return bool(abs(differences).max() <= _TOLERANCE * float(new[0]))


def _checksum(settings: Settings) -> str:
    """Of the run's length, and of the metrics on made-up counts."""
    correct = np.arange(20).reshape(4, 5) ** 2 % 31
    metrics = SubgroupCounts(np.full((4, 5), 40), correct).metrics().values()
    adapt_steps = settings.adapt_steps if "adapt" in settings.method.split("+") else 0
    facts = [settings.rounds, settings.local_epochs, adapt_steps, *(f"{m:.6f}" for m in metrics)]
    return f"{zlib.crc32(str(facts).encode()):08x}"


class _FewExamples(FederatedData):
    def __init__(self, whole: FederatedData) -> None:
        self._whole = whole

    def task(self) -> Task:
        return self._whole.task()

    def surveys(self) -> list[Survey]:
        return self._whole.surveys()

    def examples(self, task: Task, client: int, split: Split) -> Examples:
        whole = self._whole.examples(task, client, split)
        return Subset(whole, np.random.default_rng(0).permutation(len(whole))[: _EXAMPLES[split]])
