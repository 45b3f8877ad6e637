"""Which runs a sweep has, and where they lie."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from lipfed_flwr.storage.run_folder import FORMAT_VERSION, SWEEP, read_versioned, reading

COMPARISON, TABLES, FIGURES = "comparison.csv", "tables", "figures"
# Common file systems forbid these. The colon of a user's own method stays readable, as a tilde.
_ESCAPES = str.maketrans({sign: f"%{ord(sign):02X}" for sign in '%~/\\*?"<>|'} | {":": "~"})


class Slot(NamedTuple):
    """One run's place in a sweep. `varied` is empty, or holds the one varied setting."""

    method: str
    varied: dict[str, str]
    seed: int
    fold: int | None = None

    @property
    def value(self) -> str:
        """Its key in `SweepLayout.settings`."""
        return next(iter(self.varied.values()), "")

    @property
    def folder(self) -> Path:
        names = [self.method, *(f"{name}={value}" for name, value in self.varied.items())]
        safe = (name.translate(_ESCAPES) for name in names)
        return Path(*safe, f"seed-{self.seed}", f"fold-{self.fold}" if self.fold else "")


class SweepLayout(BaseModel):
    """The content of `sweep.json`."""

    format_version: int = FORMAT_VERSION
    methods: list[str]
    seeds: list[int]
    varied_setting: str | None
    settings: dict[str, dict[str, Any]]
    """The settings that all methods and seeds share, by varied value. Without one, the key is ""."""

    @classmethod
    def read(cls, folder: Path) -> "SweepLayout":
        with reading(folder / SWEEP) as file:
            return cls(**read_versioned(file))

    @property
    def conditions(self) -> list[dict[str, str]]:
        name = self.varied_setting
        return [{name: value} if name else {} for value in self.settings]

    def slots(self) -> Iterator[Slot]:
        """Yield the runs seed by seed, so that a sweep that stops early still has pairs."""
        for seed in self.seeds:
            for varied in self.conditions:
                folds = self.settings[next(iter(varied.values()), "")].get("folds", "auto")
                for method in self.methods:
                    for fold in [None] if folds == "auto" else range(1, folds + 1):
                        yield Slot(method, varied, seed, fold)
