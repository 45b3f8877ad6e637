"""Running experiments, and the tables in which all scripts share their results.

An experiment is one method on one data set, with all its seeds. A run that is in the tables is not made
again, and one that was cut short goes on from its checkpoint. `experiments.stale` finds the rows that
a change of the code has outdated.
"""

import json
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w
from filelock import FileLock

import lipfed_flwr
from experiments.common.profiles import FACES, settings_of
from experiments.common.signature import signature_of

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
class Experiment:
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

    def signature(self, profile: str) -> str:
        return signature_of(self.settings(profile) | {"method": self.method})


def as_in_paper(data: str, method: str, seeds: int = 3, **changes: Any) -> Experiment:
    """Return an experiment in which LipFed has the paper's barrier, on each minibatch."""
    preset = {"lipfed_preset": "tuned"} if "lipfed" in method.split("+") else {}
    return Experiment(data, method, preset | changes, tuple(range(seeds)))


def grid(data: Iterable[str], methods: Sequence[str], **changes: Any) -> list[Experiment]:
    return [as_in_paper(name, method, **changes) for name in data for method in methods]


@dataclass(frozen=True)
class Results:
    """One profile's folder. Per data set it has a row per run, a row per round, and the settings."""

    folder: Path

    @property
    def profile(self) -> str:
        return self.folder.name

    def in_profile(self, experiment: Experiment) -> Experiment:
        """Return what this profile makes of an experiment."""
        if self.profile == "tiny":
            seeds = () if experiment.method == "fcfl" else experiment.seeds[:1]  # for two labels
            return replace(experiment, data="sample", seeds=seeds)
        is_slow = self.profile == "reduced" and experiment.data in FACES
        return replace(experiment, seeds=experiment.seeds[:1]) if is_slow else experiment

    def runs(self, experiment: Experiment) -> pd.DataFrame:
        """Return those of an experiment's runs that have been made, by seed."""
        return self._rows("csv", experiment).set_index("seed")

    def rounds(self, experiment: Experiment) -> pd.DataFrame:
        return self._rows("rounds.csv", experiment)

    def stored(self) -> list[Experiment]:
        """Return the experiments that have rows. Their settings are text, as on the command line."""
        found = []
        for file in sorted(set(self.folder.glob("*.csv")) - set(self.folder.glob("*.rounds.csv"))):
            for (method, variant), rows in self._read(file.name).groupby(KEY[:2]):
                pairs = (word.partition("=") for word in str(variant).split() if word != "plain")
                changes = {name.replace("-", "_"): value for name, _, value in pairs}
                found.append(Experiment(file.stem, str(method), changes, tuple(rows["seed"])))
        return found

    def missing(self, experiments: Iterable[Experiment]) -> list[Experiment]:
        """Return each experiment once, with only the seeds that are still to run."""
        wanted: dict[tuple[str, str, str], Experiment] = {}
        for experiment in map(self.in_profile, experiments):
            key = experiment.data, experiment.method, experiment.variant
            seeds = {*experiment.seeds, *wanted.get(key, experiment).seeds} - set(
                self.runs(experiment).index
            )
            wanted[key] = replace(experiment, seeds=tuple(sorted(seeds)))
        return [experiment for experiment in wanted.values() if experiment.seeds]

    def make(self, experiment: Experiment, out: Path, engine: str = "auto") -> dict[str, str]:
        """Run an experiment in a folder under `out`, store what completes, and return the failures."""
        folder = (
            out
            / self.profile
            / experiment.data
            / experiment.variant.replace(" ", "_")
            / experiment.method
        )
        begun = (
            lipfed_flwr.load(folder).comparison["seed"] if (folder / "sweep.json").exists() else []
        )
        seeds = sorted({*experiment.seeds, *begun})
        code = {"commit": _commit(), "signature": experiment.signature(self.profile)}
        codes = _code_at_start(folder.with_name(f"{experiment.method}.code.json"), seeds, code)
        sweep = lipfed_flwr.compare(
            methods=[experiment.method],
            seeds=seeds,
            out=folder,
            engine=engine,
            **experiment.settings(self.profile),
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(out / "results.lock"):  # several scripts may run at once
            for run in sweep.runs.values():
                if run.status == "completed" and run.settings["seed"] in experiment.seeds:
                    self._store(experiment, run, codes[str(run.settings["seed"])])
        return sweep.failures

    def _store(self, experiment: Experiment, run: lipfed_flwr.Run, code: dict[str, str]) -> None:
        key = {
            "method": experiment.method,
            "variant": experiment.variant,
            "seed": run.settings["seed"],
        }
        more = {name: run.summary[name] for name in ("sampling_floor", "dp_epsilon_spent")}
        # The means over the groups of their lowest and highest TPR show levelling down.
        more |= {"lower_end": run.tpr.min().mean(), "upper_end": run.tpr.max().mean()}
        more |= {"device": run.summary["device"]} | code
        rounds = run.rounds[["round", "accuracy", "subgroup_discrepancy"]].dropna().round(4)
        self._add(f"{experiment.data}.rounds.csv", rounds.assign(**key)[[*KEY, *rounds]])
        self._add(f"{experiment.data}.csv", pd.DataFrame([key | run.metrics | more]).round(6))
        if not experiment.changes:
            shared = {k: v for k, v in run.settings.items() if k not in _OWN_SETTINGS}
            (self.folder / f"{experiment.data}.toml").write_text(tomli_w.dumps(shared))

    def _read(self, name: str) -> pd.DataFrame:
        file = self.folder / name
        if not file.exists():
            return pd.DataFrame(columns=[*KEY, *METRICS, "signature"])
        status = file.stat()
        return _read_csv(file, (status.st_ino, status.st_size, status.st_mtime_ns))

    def _rows(self, suffix: str, experiment: Experiment) -> pd.DataFrame:
        experiment = self.in_profile(experiment)
        rows = self._read(f"{experiment.data}.{suffix}")
        is_own = (rows["method"] == experiment.method) & (rows["variant"] == experiment.variant)
        return rows[is_own & rows["seed"].isin(experiment.seeds)]

    def _add(self, name: str, rows: pd.DataFrame) -> None:
        earlier = self._read(name)
        table = pd.concat([earlier, rows]) if len(earlier) else rows
        key = [column for column in (*KEY, "round") if column in table]
        temporary = self.folder / f".{name}"
        table.drop_duplicates(key, keep="last").sort_values(key).to_csv(temporary, index=False)
        temporary.replace(self.folder / name)


@lru_cache(maxsize=64)
def _read_csv(file: Path, version: tuple[int, ...]) -> pd.DataFrame:
    """Read each version of a file once. Another script may add rows at any time."""
    return pd.read_csv(file, dtype={"commit": str})


def _code_at_start(file: Path, seeds: list[int], now: dict[str, str]) -> dict[str, dict[str, str]]:
    """A run names the code with which it began, however much later it reaches the tables."""
    codes = dict.fromkeys(map(str, seeds), now)
    codes |= json.loads(file.read_text()) if file.exists() else {}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(codes))
    return codes


def _commit() -> str:
    """Name the package's code: a commit, with + if it has changed since."""

    def git(*words: str) -> str:
        root = Path(lipfed_flwr.__file__).parents[1]
        return subprocess.run(["git", *words], cwd=root, capture_output=True, text=True).stdout

    try:
        changed = git("status", "--porcelain", "lipfed_flwr", "baselines")
        return git("rev-parse", "--short", "HEAD").strip() + ("+" if changed else "")
    except FileNotFoundError:
        return ""
