"""Counting people, who may have several rows. Without `people`, each row is a person."""

from typing import Any

import numpy as np

from lipfed_flwr.core.types import Indices


def one_row_a_person(keys: Indices, people: Indices | None) -> Any:
    """Return an index that picks each person's first row under each key."""
    if people is None:
        return slice(None)
    return np.unique(keys * (people.max(initial=0) + 1) + people, return_index=True)[1]


def people_by(keys: Indices, people: Indices | None, size: int = 0) -> Indices:
    return np.bincount(keys[one_row_a_person(keys, people)], minlength=size)
