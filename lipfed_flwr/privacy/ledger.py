"""A client's own record of all that it has released. `docs/reference.md` defines the file."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock
from pydantic import BaseModel, Field

from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.privacy.budget import Budget, rounded

Values = dict[str, Any]


class Limit(NamedTuple):
    """The most that all of a node's runs may spend."""

    epsilon: float
    delta: float = 0
    covers_model: bool = True


class _Release(BaseModel):
    epsilon: float = Field(ge=0, allow_inf_nan=False)
    delta: float = Field(default=0, ge=0, lt=1)
    """Above 0 for the model, and for nothing else."""
    values: Values


class _Entries(BaseModel):
    format_version: Literal[2]
    runs: dict[str, dict[str, _Release]]


def _spent(releases: Iterable[_Release], with_model: bool = True) -> tuple[float, float]:
    counted = [each for each in releases if with_model or not each.delta]
    return math.fsum(each.epsilon for each in counted), math.fsum(each.delta for each in counted)


@dataclass(frozen=True)
class Ledger:
    """Charges one run's releases against that run's budget, and all runs' against the node's limit."""

    path: Path
    run: str
    budget: Budget
    limit: Limit | None = None
    migrated: Callable[[Values], Values] = dict
    """Brings the file's content to today's form."""

    def spent(self) -> float:
        """Return the epsilon that this run has been charged."""
        return rounded(_spent(self._read().runs[self.run].values())[0])

    def has(self, name: str) -> bool:
        return name in self._read().runs[self.run]

    def check_whole_run_fits(self) -> None:
        """Refuse at the start a run that the node's limit would stop halfway."""
        entries, budget = self._read(), self.budget
        with_model = bool(self.limit and self.limit.covers_model)
        whole = (budget.total, budget.delta) if with_model else (budget.statistics, 0)
        spent = _spent(entries.runs[self.run].values(), with_model)
        self._check_limit(entries, whole[0] - spent[0], whole[1] - spent[1])

    def release(
        self, name: str, epsilon: float, make: Callable[[], Values], delta: float = 0
    ) -> Values:
        """Return the stored release of this name. If there is none, charge, make and store it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            entries = self._read()
            releases, most = entries.runs[self.run], self.budget.statistics
            if name not in releases:
                spent = _spent(releases.values(), with_model=False)[0]
                if not delta and rounded(spent + epsilon) > rounded(most):
                    raise RefusalError(f"it has spent this run's privacy budget, epsilon {most:g}.")
                if not delta or (self.limit and self.limit.covers_model):
                    self._check_limit(entries, epsilon, delta)
                releases[name] = _Release(epsilon=epsilon, delta=delta, values=make())
                # On disk before it is sent: a crash may waste a charge, but never forgets one.
                text = entries.model_dump_json(exclude_defaults=True)
                write_atomically(self.path, text + "\n", durable=True)
            return releases[name].values

    def _check_limit(self, entries: _Entries, *needed: float) -> None:
        if not (limit := self.limit):
            return
        releases = (each for run in entries.runs.values() for each in run.values())
        names = ("epsilon", "dp-limit"), ("delta", "dp-delta-limit")
        sums = zip(names, _spent(releases, limit.covers_model), needed, limit[:2], strict=True)
        for (what, key), spent, more, most in sums:
            if rounded(spent + more) > most:
                raise RefusalError(
                    f"the run needs {what} {more:.6g} more, but the node has spent {spent:.6g} of "
                    f"its {key} of {most:g}. Lower the run's budget, or ask the node's operator."
                )

    def _read(self) -> _Entries:
        try:
            entries = _Entries.model_validate(self.migrated(json.loads(self.path.read_bytes())))
        except FileNotFoundError:
            entries = _Entries(format_version=2, runs={})
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RefusalError(
                f"its privacy ledger {self.path} is damaged, or from a later release. Restore it, "
                "or upgrade. Deleting it forgets what has been spent."
            ) from None
        entries.runs.setdefault(self.run, {})
        return entries
