"""The types of settings whose values need a check of their own."""

import math
import os
import re
from contextlib import suppress
from datetime import date
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.importing import import_string
from lipfed_flwr.core.errors import InputError, suggestion
from lipfed_flwr.core.wording import ACCEPTABLE

FRAME = "dataframe:"
"""How `data` starts if it was a DataFrame. Its checksum follows."""


def is_frame(data: Any) -> bool:
    return isinstance(data, str) and bool(re.fullmatch(FRAME + "[0-9a-f]{16}", data))


def as_name_list(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return ",".join('"' + i.replace('"', '""') + '"' if "," in i else i for i in split_list(value))


def levels(lowest: float, highest: float) -> BeforeValidator:
    """Check a list of numbers that is cycled over the clients."""

    def checked(value: Any) -> str:
        with suppress(ValueError):
            levels = [float(item) for item in split_list(value)]
            if levels and all(lowest <= level <= highest for level in levels):
                return ",".join(map(str, levels))
        raise ValueError(f"it should be numbers from {lowest} to {highest}, separated by commas")

    return BeforeValidator(checked)


def _column_and_limit(text: str) -> str:
    if not (match := re.fullmatch(r"\s*(.+?)\s*=\s*(\d{4}-\d\d-\d\d|-?\d+(?:\.\d+)?)\s*", text)):
        raise ValueError("it should be a column and a date or number, as in admitted=2023-12-31")
    if "-" in match[2][1:]:
        date.fromisoformat(match[2])
    return f"{match[1]}={match[2]}"


def _low_and_high(value: Any) -> str:
    with suppress(ValueError):
        low, high = map(float, split_list(value))
        if -math.inf < low < high < math.inf:
            return f"{low:.15g},{high:.15g}"
    raise ValueError("it should be two numbers, the lower first, as in 0,4095")


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name or "utf-8")
    except LookupError:
        raise ValueError("it should be an encoding, such as cp1251 or shift_jis") from None
    return name


def _usable_budget(epsilon: float) -> float:
    if not 1e-4 <= epsilon <= 1e12:
        raise ValueError("it should be from 0.0001 to 1e12. For no noise, leave it out")
    return epsilon


def _host_and_port(address: str) -> str:
    if not re.fullmatch(r"[^/]+:\d+", address):
        raise ValueError("it should be the head's HOST:PORT, as `ray start --head` prints it")
    return address


def _threshold(value: Any) -> float | str:
    aim, _, number = str(value).rpartition("=")
    with suppress(ValueError):
        if not aim and 0 <= float(number) <= 1:
            return float(number)
        if aim.strip().lower() == "sensitivity" and 0 < float(number) <= 1:
            return f"sensitivity={float(number)}"
    raise ValueError("it should be a probability such as 0.2, or an aim such as sensitivity=0.8")


def _known_dataset(name: str) -> str:
    import_string(name, dict.fromkeys(catalog.DATASETS, ""), "dataset")
    return name


def _known_model(name: str) -> str:
    if name.startswith(catalog.HF):
        place = os.path.expanduser(name.removeprefix(catalog.HF))
        if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", place) and not os.path.isdir(place):
            return name
        if not place.strip():
            raise ValueError("it should go on with a name on the hub, or a folder")
        return catalog.HF + os.path.abspath(place)
    if not name.startswith(catalog.TIMM):
        import_string(name, catalog.MODELS, "model")
    elif not re.fullmatch(r"[\w.-]+", name.removeprefix(catalog.TIMM)):
        raise ValueError("it should have one of timm's own names, as in timm:resnet18.a1_in1k")
    return name


def _augmentations(value: Any) -> str | None:
    known, names = ("flip", "shift", "colour"), set(split_list(value)) - {"none"}
    if names - set(known):
        raise ValueError("it should be none, or some of flip, shift and colour, with commas")
    return ",".join(name for name in known if name in names) or None


def _known_method(name: str) -> str:
    parts = [part.strip() for part in name.split("+")]
    for part in parts:
        import_string(part, catalog.METHODS, "method")
        if parts.count(part) > 1:
            raise InputError(f"The method '{name}' names '{part}' twice. Name each part once.")
    return "+".join(parts)


def known_problems(entries: str | None) -> str | None:
    for code in (entry.partition(":")[0] for entry in split_list(entries)):
        if code not in ACCEPTABLE:
            advice = suggestion(code, ACCEPTABLE)
            raise InputError(f"accept names '{code}', which is no problem. {advice}")
    return entries


NameList = Annotated[str | None, BeforeValidator(as_name_list)]
ProblemList = Annotated[NameList, AfterValidator(known_problems)]
Augmentations = Annotated[str | None, BeforeValidator(_augmentations)]
ColumnAndLimit = Annotated[str, AfterValidator(_column_and_limit)] | None
LowAndHigh = Annotated[str, BeforeValidator(_low_and_high)] | None
Encoding = Annotated[str, AfterValidator(_known_encoding)] | None
Epsilon = Annotated[float, AfterValidator(_usable_budget)] | None
HostAndPort = Annotated[str, AfterValidator(_host_and_port)] | None
Threshold = Annotated[float | str, BeforeValidator(_threshold)] | None
DatasetName = Annotated[str, AfterValidator(_known_dataset)]
ModelName = Annotated[str, AfterValidator(_known_model)]
MethodName = Annotated[str, AfterValidator(_known_method)]
