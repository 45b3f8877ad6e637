"""What `lipfed tune` searched, tried and chose: the content of `tuning.json`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lipfed_flwr.config.search import Range
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage.run_folder import FORMAT_VERSION, TUNING, read_versioned, reading
from lipfed_flwr.storage.sweep_layout import Table


class Trial(BaseModel):
    """One try. It is stored before it trains, so that a resume never has to propose it again."""

    values: Table
    score: float | None = None
    """The objective's mean over the tuning seeds, negated if lower is better."""
    metrics: dict[str, float | None] = {}
    is_constant: bool = False
    error: str | None = None

    @property
    def is_done(self) -> bool:
        return self.score is not None or self.error is not None


class Tuning(BaseModel):
    format_version: int = FORMAT_VERSION
    methods: list[str]
    seeds: list[int]
    tuning_seeds: list[int]
    trials: int
    objective: str
    settings: Table
    """Only those that the user gave, and `split-seed`."""
    method_settings: dict[str, Table]
    ranges: dict[str, dict[str, Range]]
    """By method and setting."""
    tried: dict[str, list[Trial]] = {}

    @classmethod
    def read(cls, folder: Path) -> "Tuning | None":
        if not (folder / TUNING).is_file():
            return None
        with reading(folder / TUNING) as file:
            return cls(**migrations.tuning(read_versioned(file), folder))

    def write(self, folder: Path) -> None:
        write_atomically(folder / TUNING, self.model_dump_json(indent=1) + "\n", durable=True)

    def best(self, method: str) -> Trial | None:
        """Return the trial with the best score, and the first of equals. Constant models are last."""
        scored = (trial for trial in self.tried.get(method, ()) if trial.score is not None)
        return max(scored, key=lambda trial: (not trial.is_constant, trial.score), default=None)

    def chosen(self, method: str) -> dict[str, Any]:
        """Return the settings of its own with which a method is tested."""
        best = self.best(method)
        return self.method_settings.get(method, {}) | (best.values if best else {})
