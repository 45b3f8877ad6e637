"""A client's own record of all that it has released. `docs/privacy.md` defines the file."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.privacy.budget import rounded

Values = dict[str, list[int]]


class _Release(BaseModel):
    epsilon: float = Field(gt=0, allow_inf_nan=False)
    values: Values


class _Entries(BaseModel):
    format_version: Literal[1]
    runs: dict[str, dict[str, _Release]]

    def spent(self, run: str | None = None) -> float:
        runs = self.runs.values() if run is None else [self.runs.get(run, {})]
        return math.fsum(release.epsilon for releases in runs for release in releases.values())


class Ledger:
    """Charges one run's releases against that run's total, and all runs' against the node's limit."""

    def __init__(self, path: Path, run: str, run_total: float, node_limit: float | None) -> None:
        self._path, self._run = path, run
        self._run_total, self._node_limit = run_total, node_limit

    def spent(self) -> float:
        """Return what this run has been charged."""
        return rounded(self._read().spent(self._run))

    def check_whole_run_fits(self) -> None:
        """Refuse at the start a run that the node's limit would stop halfway."""
        entries = self._read()
        self._check_node_limit(entries, self._run_total - entries.spent(self._run))

    def release(self, name: str, epsilon: float, make: Callable[[], Values]) -> Values:
        """Return the stored release of this name. If there is none, charge, make and store it."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._path.with_suffix(".lock")):
            entries = self._read()
            releases = entries.runs.setdefault(self._run, {})
            if name not in releases:
                if rounded(entries.spent(self._run) + epsilon) > rounded(self._run_total):
                    raise RefusalError(
                        f"it has spent this run's privacy budget, epsilon {self._run_total:g}."
                    )
                self._check_node_limit(entries, epsilon)
                releases[name] = _Release(epsilon=epsilon, values=make())
                # On disk before it is sent: a crash may waste a charge, but never forgets one.
                write_atomically(self._path, entries.model_dump_json() + "\n", durable=True)
            return releases[name].values

    def _check_node_limit(self, entries: _Entries, needed: float) -> None:
        limit = self._node_limit
        if limit is not None and rounded(entries.spent() + needed) > limit:
            raise RefusalError(
                f"the run needs epsilon {needed:.6g} more, but the node has spent "
                f"{entries.spent():.6g} of its dp-limit of {limit:g}. Lower the run's budget, or "
                "ask the node's operator."
            )

    def _read(self) -> _Entries:
        try:
            return _Entries.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return _Entries(format_version=1, runs={})
        except ValidationError:
            raise RefusalError(
                f"its privacy ledger {self._path} is damaged, or from a later release. Restore it, "
                "or upgrade. Deleting it forgets what has been spent."
            ) from None
