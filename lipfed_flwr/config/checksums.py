"""Checksums of the user's own methods and models, so that an edit between two runs shows."""

import sys
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from lipfed_flwr.config.catalog import is_pretrained
from lipfed_flwr.config.importing import MAIN, import_object, user_modules


def code_checksums(names: Iterable[str]) -> dict[str, str]:
    """Return a checksum of each `module:Name` as it is in memory, and of the files behind them.

    A script is edited all the time, and a notebook has no file, so there only the first counts.
    """
    references = [name for name in names if ":" in name and not is_pretrained(name)]
    found = {r: _described(import_object(r), r.startswith(MAIN)).encode() for r in references}
    modules = {r.partition(":")[0] for r in references if not r.startswith(MAIN)}
    for name in sorted(modules | user_modules() if modules else ()):
        if (file := Path(getattr(sys.modules.get(name), "__file__", None) or "")).is_file():
            found[name] = file.read_bytes()
    return {name: f"{zlib.crc32(code):08x}" for name, code in found.items()}


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    return [name for name in changed if ":" not in name] or changed


def _described(value: Any, with_values: bool, within: tuple[Any, ...] = ()) -> str:
    """Describe what a class or function does and, `with_values`, the values that it holds."""
    parts: Iterable[Any]
    match value:
        case _ if any(value is outer for outer in within):
            return ""
        case type() | FunctionType() if within and value.__module__ != within[0].__module__:
            return value.__qualname__
        case type():
            own = [v for k, v in vars(value).items() if callable(v) or not k.startswith("__")]
            parts = [
                v for v in (*own, *value.__bases__) if v is not getattr(value, "Options", None)
            ]
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = value.__code__, value.__defaults__, value.__kwdefaults__, cells
        case CodeType():
            constants = [_described(constant, True, within) for constant in value.co_consts]
            return repr((value.co_code, value.co_names, constants))
        case classmethod() | staticmethod():
            parts = [value.__func__]
        case tuple() | list() | dict() if with_values:
            parts = value.items() if isinstance(value, dict) else value
        case _:
            return repr(value) if with_values and isinstance(value, float | int | str) else ""
    return f"({','.join(_described(part, with_values, (*within, value)) for part in parts)})"
