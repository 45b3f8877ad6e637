"""Site models on disk: within a client's state, and as a finished file of their own."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from lipfed_flwr.config.checksums import code_checksums
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Weights
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage.checksummed_file import read_checksummed, write_checksummed
from lipfed_flwr.storage.run_folder import SITE_MODELS

_WEIGHTS, _RULE = "run.site.weights/", "run.site.rule"


def joined_state(state: Weights, site: SiteModel) -> Weights:
    """Return a method's state with the site's model in it, so that both are saved as one."""
    if not site.weights and _rule(site) == _rule(SiteModel()):
        return state
    rule = np.frombuffer(json.dumps(_rule(site), allow_nan=False).encode(), np.uint8)
    return state | {_WEIGHTS + name: a for name, a in site.weights.items()} | {_RULE: rule}


def split_state(stored: Weights) -> tuple[Weights, SiteModel]:
    """Undo `joined_state`."""
    if _RULE not in stored:
        return stored, SiteModel()
    state = {n: a for n, a in stored.items() if not n.startswith((_WEIGHTS, _RULE))}
    weights = {n.removeprefix(_WEIGHTS): a for n, a in stored.items() if n.startswith(_WEIGHTS)}
    return state, _site_model(weights, json.loads(stored[_RULE].tobytes()))


def file_in_run(run_folder: Path, client: int) -> Path:
    return run_folder / SITE_MODELS / f"{client}.safetensors"


def file_at_node(folder: Path, rounds: int) -> Path:
    """A finished model may be approved and in use, so more rounds get a file of their own."""
    first = folder / "site-model.safetensors"
    with suppress(InputError):
        if not first.exists() or SiteModelFile.read(first).rounds == rounds:
            return first
    return first.with_stem(f"site-model-{rounds}-rounds")


@dataclass(frozen=True)
class SiteModelFile:
    """A site's finished model. The file's arrays replace those entries of the global model, and its
    metadata holds `site`, `run_id`, `rounds`, `offsets`, `threshold` and `notes`."""

    site: str
    model: SiteModel
    run_id: str
    rounds: int
    settings: dict[str, Any] | None = None
    task: Task | None = None
    """With these two and every weight, the file predicts without its run's folder."""
    code: dict[str, str] = field(default_factory=dict)
    """Checksums of the code of a user's own model."""

    def standing_alone(self, global_model: Weights, settings: dict[str, Any], task: Task) -> Self:
        whole = replace(self.model, weights=global_model | self.model.weights)
        code = code_checksums([settings["model"]])
        return replace(self, model=whole, settings=settings, task=task, code=code)

    def write(self, path: Path) -> None:
        facts = {"site": self.site, "run_id": self.run_id, "rounds": self.rounds}
        if self.task:
            task = self.task.model_dump_json()
            facts |= {"settings": self.settings, "task": task, "code": self.code}
        write_checksummed(path, self.model.weights, facts | _rule(self.model))

    @classmethod
    def read(cls, path: Path) -> Self:
        weights, facts = read_checksummed(path, "Name a site's model file, or restore this one.")
        if "site" not in facts:
            raise InputError(f"{path} is not a site's model. Name a run's folder instead.")
        file = cls(facts["site"], _site_model(weights, facts), facts["run_id"], facts["rounds"])
        if "task" not in facts:
            return file
        settings, task = migrations.settings(facts["settings"]), migrations.task(facts["task"])
        return replace(file, settings=settings, task=task, code=facts.get("code", {}))


def _rule(site: SiteModel) -> dict[str, Any]:
    offsets = None if site.offsets is None else np.asarray(site.offsets, float).tolist()
    notes = {name: np.asarray(value).item() for name, value in site.notes.items()}
    return {"offsets": offsets, "threshold": site.threshold, "notes": notes}


def _site_model(weights: Weights, rule: dict[str, Any]) -> SiteModel:
    offsets = None if rule["offsets"] is None else np.array(rule["offsets"])
    return SiteModel(weights, offsets, rule["threshold"], rule["notes"])
