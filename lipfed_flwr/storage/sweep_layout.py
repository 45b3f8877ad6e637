"""`sweep.json` and `tuning.json`: which runs a sweep has and where, and what a search tried."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, computed_field

from lipfed_flwr.config.search import Range
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage.run_folder import FORMAT_VERSION, SWEEP, TUNING, read_versioned, reading

COMPARISON, TABLES, FIGURES = "comparison.csv", "tables", "figures"
_FORMAT_VERSION = 2
# Common file systems forbid these. The colon of a user's own method stays readable, as a tilde.
_ESCAPES = str.maketrans({sign: f"%{ord(sign):02X}" for sign in '%~/\\*?"<>|'} | {":": "~"})
Table = dict[str, Any]


def folder_name(text: str) -> str:
    return text.translate(_ESCAPES)


def conditions_of(vary: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Return every combination of the varied values. Without any, there is one, which is empty."""
    return [dict(zip(vary, values, strict=True)) for values in product(*vary.values())]


def key_of(condition: Mapping[str, str]) -> str:
    return ";".join(condition.values())


class Slot(NamedTuple):
    """One run's place in a sweep. `varied` has the value of each varied setting."""

    method: str
    varied: dict[str, str]
    seed: int
    fold: int | None = None

    @property
    def key(self) -> str:
        return key_of(self.varied)

    @property
    def folder(self) -> Path:
        names = [self.method, *(f"{name}={value}" for name, value in self.varied.items())]
        fold = f"fold-{self.fold}" if self.fold else ""
        return Path(*map(folder_name, names), f"seed-{self.seed}", fold)


class SweepLayout(BaseModel):
    """The content of `sweep.json`."""

    format_version: int = _FORMAT_VERSION
    methods: list[str]
    seeds: list[int]
    vary: dict[str, list[str]] = {}
    settings: dict[str, Table]
    """The settings that all methods and seeds share, by the key of a condition."""
    given: list[str] = []
    """The names of those that the user gave. The others are defaults."""
    method_settings: dict[str, Table] = {}
    """By method, the settings that it was given for itself."""
    overrides: dict[str, dict[str, Table]] = {}
    """By method and key: those, and the defaults that follow from them."""
    ignored: dict[str, dict[str, str]] = {}
    """By method, each varied setting that it ignores, with the one value at which it trains."""
    joined: list[Slot] = []
    """The runs that `lipfed report` joined. They need not fill a grid, or share their settings."""

    @computed_field
    def varied_setting(self) -> str | None:
        return next(iter(self.vary)) if len(self.vary) == 1 else None

    @classmethod
    def read(cls, folder: Path) -> "SweepLayout":
        with reading(folder / SWEEP) as file:
            return cls(**migrations.sweep(read_versioned(file, _FORMAT_VERSION)))

    def write(self, folder: Path) -> None:
        write_atomically(folder / SWEEP, self.model_dump_json(indent=1) + "\n")

    @property
    def conditions(self) -> list[dict[str, str]]:
        return conditions_of(self.vary)

    def table(self, method: str, key: str) -> Table:
        """Return a method's settings in one condition."""
        return self.settings[key] | self.overrides.get(method, {}).get(key, {})

    def source(self, slot: Slot) -> Slot:
        """Return the slot whose run fills this one. A repeat's folder is a link to that."""
        return slot._replace(varied=slot.varied | self.ignored.get(slot.method, {}))

    def slots(self) -> Iterator[Slot]:
        """Yield the slots seed by seed, so that a sweep that stops early still has pairs."""
        if self.joined:
            yield from self.joined
            return
        for seed, varied, method in product(self.seeds, self.conditions, self.methods):
            folds = self.settings[key_of(varied)]["folds"]
            for fold in [None] if folds == "auto" else range(1, folds + 1):
                yield Slot(method, varied, seed, fold)

    def trained_slots(self) -> list[Slot]:
        return [slot for slot in self.slots() if self.source(slot) == slot]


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
    """The content of `tuning.json`."""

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
