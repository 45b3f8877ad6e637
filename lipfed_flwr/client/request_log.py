"""A deployed node's own record of which run asked it for what, and of what it sent."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.payload import view_of

_MOST_VALUES_LISTED = 256
_DESCRIPTION = "run.description"


class RequestLog:
    """`requests.jsonl` gets a line for each request and each reply. `docs/reference.md` has the keys."""

    def __init__(self, site_folder: Path, flower_run: int, message: str) -> None:
        self._folder = site_folder / "log"
        self._header = {"flower_run": str(flower_run), "message": message}

    def asked(self, kind: str, values: Mapping[str, Any]) -> None:
        """A run's description is long and seldom changes, so each has a file of its own."""
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        values = dict(values)
        if str(values.get("run.ask")).startswith("audit"):
            kind = "audit"
        if text := str(values.get(_DESCRIPTION, "")):
            values[_DESCRIPTION] = name = f"{_checksum(text.encode())[:16]}.json"
            if not (self._folder / name).exists():
                write_atomically(self._folder / name, text)
        self._add({"asked": kind, "with": _described(values)})

    def sending(self, values: Mapping[str, Any]) -> None:
        self._add({"sent": _described(values)})

    def _add(self, entry: dict[str, Any]) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        with (self._folder / "requests.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"time": time} | self._header | entry, default=str) + "\n")


def _described(value: Any) -> Any:
    """Keep numbers, text and small arrays whole. Give a large array's shape and checksum."""
    if isinstance(value, Mapping):
        return {name: _described(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_described(each) for each in value]
    if not isinstance(value, bytes):
        return value
    with suppress(ValueError):
        if (array := view_of(value)).size <= _MOST_VALUES_LISTED:
            return array.tolist()
        return {"shape": array.shape, "sha256": _checksum(value)}
    return {"bytes": len(value), "sha256": _checksum(value)}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
