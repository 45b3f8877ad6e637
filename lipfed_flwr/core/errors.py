"""The two ways in which a job can go wrong."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Self

OUT_OF_MEMORY_ADVICE = "If memory ran out, lower parallel-clients or batch-size."
GPU_MEMORY_ADVICE = (
    "Lower parallel-clients (under `flwr run`, raise client-resources-num-gpus) and resume, or "
    "start a run with a lower batch-size."
)


class InputError(ValueError):
    """A setting or an input file cannot be used. Nothing was trained; `lipfed` exits with 2."""

    sendable: str | None = None
    """The cause without any cell of the data. A deployed node sends no other text of this error."""

    def sent_as(self, text: str) -> Self:
        self.sendable = text
        return self


class RefusalError(InputError):
    """A client will not take part as asked. The message holds nothing of its data."""


class RunError(RuntimeError):
    """A run began and could not finish. `lipfed` exits with 1."""


class MachineError(RunError):
    """The cause lies in a machine and not in the settings: its disk, its memory or its connection."""


def file_trouble(error: OSError) -> str:
    """Return the rest of a sentence that starts with who met the error."""
    advice = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Fix that"
    return f"cannot use {error.filename or 'a file'}: {error.strerror}. {advice}, and resume."


def suggestion(given: str, known: Iterable[str], *, most_listed: int = 20) -> str:
    """Return a sentence that offers the nearest known name, or else lists the names."""
    names = list(known)
    by_folded = {name.casefold(): name for name in names}
    if nearest := get_close_matches(given.casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    return f"Choose from: {listing(names, most_listed)}."


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names with commas, cutting a long list short."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def clients_named(names: Iterable[object], most: int = 20) -> str:
    """Return "client 1" or "clients 1, 2", since a bare number would read as a count."""
    texts = list(names)
    return f"{'clients' if len(texts) > 1 else 'client'} {listing(texts, most)}"
