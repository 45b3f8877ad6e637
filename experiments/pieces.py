"""Running experiments in pieces, and the tables in which all scripts share their results.

A piece is one method on one data set, with all its seeds. A run that is in the tables is not made
again, even if the code has changed since, and one that was cut short goes on from its checkpoint.
"""

import json
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w
from filelock import FileLock
from profiles import FACES, settings_of

import lipfed_flwr

KEY = ["method", "variant", "seed"]
METRICS = [
    "accuracy",
    "subgroup_discrepancy",
    "group_discrepancy",
    "worst_client_accuracy",
    "worst_subgroup_tpr",
]
_OWN_SETTINGS = ("method", "seed", "out", "data-dir", "data")


@dataclass(frozen=True)
class Piece:
    data: str
    method: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    """Settings on top of the profile's."""
    seeds: tuple[int, ...] = (0, 1, 2)

    @property
    def variant(self) -> str:
        words = (f"{name.replace('_', '-')}={value}" for name, value in self.changes.items())
        return " ".join(words) or "plain"

    def settings(self, profile: str) -> dict[str, Any]:
        usual = settings_of(profile, self.data)
        if profile == "tiny":  # it only shows that a script works, so it stays tiny
            return {k: v for k, v in self.changes.items() if k != "group_by"} | usual
        return usual | dict(self.changes)


def grid(data: Iterable[str], methods: Iterable[str], **changes: Any) -> list[Piece]:
    return [Piece(name, method, changes) for name in data for method in methods]


@dataclass(frozen=True)
class Results:
    """One profile's folder. Per data set it has a row per run, a row per round, and the settings."""

    folder: Path

    @property
    def profile(self) -> str:
        return self.folder.name

    def sized(self, piece: Piece) -> Piece:
        """Return what this profile makes of a piece."""
        if self.profile == "tiny":
            return replace(piece, data="sample", seeds=piece.seeds[:1])
        is_slow = self.profile == "reduced" and piece.data in FACES
        return replace(piece, seeds=piece.seeds[:1]) if is_slow else piece

    def runs(self, piece: Piece) -> pd.DataFrame:
        """Return those of a piece's runs that have been made, by seed."""
        return self._rows("csv", piece).set_index("seed")

    def rounds(self, piece: Piece) -> pd.DataFrame:
        return self._rows("rounds.csv", piece)

    def missing(self, pieces: Iterable[Piece]) -> list[Piece]:
        """Return each piece once, with only the seeds that are still to run."""
        wanted: dict[tuple[str, str, str], Piece] = {}
        for piece in map(self.sized, pieces):
            key = piece.data, piece.method, piece.variant
            seeds = {*piece.seeds, *wanted.get(key, piece).seeds} - set(self.runs(piece).index)
            wanted[key] = replace(piece, seeds=tuple(sorted(seeds)))
        return [piece for piece in wanted.values() if piece.seeds]

    def make(self, piece: Piece, out: Path) -> dict[str, str]:
        """Run a piece in a folder under `out`, store what completes, and return the failures."""
        folder = out / self.profile / piece.data / piece.variant.replace(" ", "_") / piece.method
        begun = (
            lipfed_flwr.load(folder).comparison["seed"] if (folder / "sweep.json").exists() else []
        )
        seeds = sorted({*piece.seeds, *begun})
        commits = _commits_at_start(folder.with_name(f"{piece.method}.commits.json"), seeds)
        sweep = lipfed_flwr.compare(
            methods=[piece.method],
            seeds=seeds,
            out=folder,
            **piece.settings(self.profile),
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(out / "results.lock"):  # several scripts may run at once
            for run in sweep.runs.values():
                if run.status == "completed" and run.settings["seed"] in piece.seeds:
                    self._store(piece, run, commits[str(run.settings["seed"])])
        return sweep.failures

    def _store(self, piece: Piece, run: lipfed_flwr.Run, commit: str) -> None:
        key = {"method": piece.method, "variant": piece.variant, "seed": run.settings["seed"]}
        more = {name: run.summary[name] for name in ("sampling_floor", "dp_epsilon_spent")}
        # The means over the groups of their lowest and highest TPR show levelling down.
        more |= {"lower_end": run.tpr.min().mean(), "upper_end": run.tpr.max().mean()}
        more |= {"device": run.summary["device"], "commit": commit}
        rounds = run.rounds[["round", "accuracy", "subgroup_discrepancy"]].dropna().round(4)
        self._add(f"{piece.data}.rounds.csv", rounds.assign(**key)[[*KEY, *rounds]])
        self._add(f"{piece.data}.csv", pd.DataFrame([key | run.metrics | more]).round(6))
        if not piece.changes:
            shared = {k: v for k, v in run.settings.items() if k not in _OWN_SETTINGS}
            (self.folder / f"{piece.data}.toml").write_text(tomli_w.dumps(shared))

    def _read(self, name: str) -> pd.DataFrame:
        if not (self.folder / name).exists():
            return pd.DataFrame(columns=[*KEY, *METRICS])
        return pd.read_csv(self.folder / name, dtype={"commit": str})

    def _rows(self, suffix: str, piece: Piece) -> pd.DataFrame:
        piece = self.sized(piece)
        rows = self._read(f"{piece.data}.{suffix}")
        is_own = (rows["method"] == piece.method) & (rows["variant"] == piece.variant)
        return rows[is_own & rows["seed"].isin(piece.seeds)]

    def _add(self, name: str, rows: pd.DataFrame) -> None:
        earlier = self._read(name)
        table = pd.concat([earlier, rows]) if len(earlier) else rows
        key = [column for column in (*KEY, "round") if column in table]
        temporary = self.folder / f".{name}"
        table.drop_duplicates(key, keep="last").sort_values(key).to_csv(temporary, index=False)
        temporary.replace(self.folder / name)


def _commits_at_start(file: Path, seeds: list[int]) -> dict[str, str]:
    """A run keeps the commit at which it began, however much later it reaches the tables."""
    commits = dict.fromkeys(map(str, seeds), _commit())
    commits |= json.loads(file.read_text()) if file.exists() else {}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(commits))
    return commits


def _commit() -> str:
    """Name the package's code: a commit, with + if it has changed since."""

    def git(*words: str) -> str:
        root = Path(lipfed_flwr.__file__).parents[1]
        return subprocess.run(["git", *words], cwd=root, capture_output=True, text=True).stdout

    try:
        changed = git("status", "--porcelain", "lipfed_flwr", "baselines")
        return git("rev-parse", "--short", "HEAD").strip() + "+" * bool(changed)
    except FileNotFoundError:
        return ""
