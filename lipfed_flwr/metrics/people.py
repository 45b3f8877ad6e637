"""Counting people, who can have several rows. An export carries this, so it needs only NumPy."""

import numpy as np

from lipfed_flwr.core.types import Indices


def people_by(keys: Indices, people: Indices | None, size: int = 0) -> Indices:
    """Count the people under each key. Without `people`, each row is one."""
    once = slice(None) if people is None else first_rows(keys, people)
    return np.bincount(keys[once], minlength=size)


def first_rows(keys: Indices, people: Indices) -> Indices:
    """Return each person's first row under each key."""
    return np.unique(keys * (people.max(initial=0) + 1) + people, return_index=True)[1]
