"""The folds of a cross-validation, as one result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import pandas as pd

from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.storage.stored_audit import tables_of, write_tables
from lipfed_flwr.storage.stored_run import StoredRun


class JoinedFolds(StoredRun):
    """Every figure follows from the sum of the completed folds' counts. There is no one model."""

    def __init__(self, folds: Sequence[StoredRun]) -> None:
        self._folds, first = folds, folds[0]
        self.path, self.status, self.task = first.path.parent, first.status, first.task
        self.settings = first.settings | {"fold": "auto"}
        warnings = [text for fold in folds for text in fold.summary["warnings"]]
        missing = {k: v for fold in folds for k, v in fold.summary["missing_clients"].items()}
        self.summary = dict(first.summary)
        self.summary |= self.analysis.summary()
        found = {str(each): each for fold in folds for each in fold.summary["problems"]}
        self.summary["problems"] = list(found.values())
        self.summary |= {"warnings": list(dict.fromkeys(warnings)), "missing_clients": missing}

    @cached_property
    def evidence(self) -> Evidence:
        first, *others = (fold.evidence for fold in self._folds)
        # A sum of the exact counts could tell what each fold's rounding hides.
        return replace(first, received=sum((other.tally for other in others), first.tally))

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """One row per fold and round."""
        return pd.concat([fold.rounds for fold in self._folds], ignore_index=True)

    def write_tables(self) -> None:
        write_tables(self.path, tables_of(self.analysis))
