"""How a setting's name and value are written, and how a bad value is explained."""

import csv
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from lipfed_flwr.core.errors import InputError


def spelled(name: str) -> str:
    """Return a setting's name as flags and TOML files spell it."""
    return name.replace("_", "-")


def plain(value: Any) -> str:
    """Return a value as a flag gives it. An unset one is empty."""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def split_list(value: Any) -> list[str]:
    """Return the items of a Python list, or of a comma-separated string, which may quote them."""
    if isinstance(value, str | None):
        value = next(csv.reader([" ".join((value or "").splitlines())], skipinitialspace=True), [])
    items = value if isinstance(value, Iterable) else [value]
    return [str(item).strip() for item in items if str(item).strip()]


def level_of(levels: str | None, client: int, neutral: float = 0) -> float:
    """Return a client's value of a list that is cycled over the clients."""
    cycle = split_list(levels)
    return float(cycle[client % len(cycle)]) if cycle else neutral


def literals_of(field: FieldInfo) -> tuple[Any, ...]:
    """Return the values of a setting that takes one of a few."""
    members = get_args(field.annotation)
    nested = (value for member in members for value in get_args(member))
    return tuple(value for value in (*members, *nested) if isinstance(value, str | int))


def choices_of(field: FieldInfo) -> tuple[str, ...]:
    return tuple(map(str, literals_of(field)))


def is_switch(field: FieldInfo) -> bool:
    return bool in (field.annotation, *get_args(field.annotation))


def refuse_misplaced_bools(values: Mapping[str, Any], fields: Mapping[str, FieldInfo]) -> None:
    """pydantic would take `rounds = true` for 1."""
    for name, field in fields.items():
        if isinstance(values.get(name), bool) and not is_switch(field):
            raise InputError(f"Bad value for {spelled(name)}: it cannot be true or false.")


def explain(
    error: ValidationError, fields: Mapping[str, FieldInfo], names: Mapping[str, str] | None = None
) -> str:
    """Return the first problem as a message. `names` translates pydantic's keys to settings."""
    problem = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return str(cause)
    if not problem["loc"]:
        return f"Bad values for {', '.join(map(spelled, fields))}: {cause}"
    key = str(problem["loc"][0])
    name = names[key] if names else key
    if problem["type"] == "missing":
        return f"The setting {spelled(name)} has no default. Give it a value."
    start = f"Bad value for {spelled(name)}: {problem['input']!r}."
    if choices := choices_of(fields[name]):
        return f"{start} Choose from: {', '.join(choices)}."
    reason = str(cause or problem["msg"]).split(", unable to")[0].replace("Input", "it")
    return f"{start} {reason[0].upper()}{reason[1:]}."
