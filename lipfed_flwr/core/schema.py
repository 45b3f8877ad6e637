"""A table's preprocessing, and the TOML file that holds it."""

import math
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import read_small_text

MAX_CLASSES, MAX_CATEGORIES, MAX_FEATURES = 1000, 1000, 50_000
MAX_STANDARD_SCORE = 10  # so that one slip of the finger cannot throw the training off
_INTRODUCTION = """\
# How a table's rows become features. Edit it freely, and pass it as the setting `schema-file`.
# A number may give `range = [low, high]` in place of `mean` and `std`. A date is in days since 1970.
# A category may leave out `shares`.
# To read one site's names as another's, add a table such as [spellings.sex] with Female = "F".
"""


def as_name(text: str) -> str:
    """Undo what a program adds to a name that it took for a number or a date: 1.0 is 1."""
    found = re.fullmatch(r"(-?[1-9]\d*|0)(?:\.0+|,0)|(-?\d+\.\d+)e0|([\d-]{10})T00:00:00", text)
    return found[found.lastindex or 0] if found else unicodedata.normalize("NFC", text)


Name = Annotated[str, AfterValidator(as_name)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class NumberColumn(_Strict):
    """Becomes (x - mean) / std, and a second feature that marks gaps if `missing` is set."""

    type: Literal["number", "date"]
    mean: float
    std: float = Field(gt=0)
    missing: bool = False
    unit: str = ""
    """What may follow the number in a cell, as in 12.3 mg/L."""

    @model_validator(mode="before")
    @classmethod
    def _from_range(cls, given: Any) -> Any:
        if isinstance(given, dict) and "range" in given:
            given = dict(given)
            match given.pop("range"):
                case [int() | float() as low, int() | float() as high] if low < high:
                    # The mean and standard deviation of a uniform spread over the range.
                    return {"mean": (low + high) / 2, "std": (high - low) / 12**0.5} | given
            raise ValueError("range should be [low, high]")
        return given

    @property
    def width(self) -> int:
        return 1 + self.missing


class CategoryColumn(_Strict):
    """Becomes one indicator per value, where "" is a missing cell. Other values set none of them.

    With `shares`, each value's share p of the rows, an indicator x is standardised like a number:
    (x - p) / max(sqrt(p (1 - p)), 1/4). Without them it stays 0 or 1.
    """

    type: Literal["category"] = "category"
    values: list[Name] = Field(max_length=MAX_CATEGORIES)
    shares: list[Annotated[float, Field(ge=0, le=1)]] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shares and len(self.shares) != len(self.values):
            raise ValueError("shares needs one entry per value, or leave it out")
        return self

    @property
    def width(self) -> int:
        return len(self.values)


ColumnSchema = Annotated[NumberColumn | CategoryColumn, Field(discriminator="type")]


class Schema(_Strict):
    format_version: Literal[1, 2] = 2
    """Version 1 has its names as the first release wrote them: 1e3 as 1000, for one."""
    labels: list[Name] = Field(min_length=2, max_length=MAX_CLASSES)
    groups: dict[str, list[Name]] = {}
    """The values of each `group-by` column."""
    columns: dict[str, ColumnSchema] = {}
    spellings: dict[str, dict[Name, Name]] = {}
    """For the label's column or any column of names: other spellings, and what each stands for."""
    clips: bool = Field(default=True, repr=False)
    """Whether numbers are cut off at `MAX_STANDARD_SCORE`. The method decides, so no file holds it."""

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns.values())

    @property
    def used_columns(self) -> list[str]:
        return [name for name, rule in self.columns.items() if rule.width]

    @property
    def looks_measured(self) -> bool:
        """Tell whether it has shares, or means with more digits than a person would write."""
        return any(
            bool(c.shares) if isinstance(c, CategoryColumn) else _has_many_digits(c.mean)
            for c in self.columns.values()
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        categories = [c.values for c in self.columns.values() if isinstance(c, CategoryColumn)]
        for names in (self.labels, list(self.columns), *self.groups.values(), *categories):
            if len({name.strip().casefold() for name in names}) < len(names):
                raise ValueError(f"a name comes twice in {names[:8]}")
        return self

    def to_toml(self) -> str:
        import tomli_w  # an exported model does without it

        content = self.model_dump(exclude={"clips"} if self.spellings else {"clips", "spellings"})
        for column in content["columns"].values():
            if column.get("unit") == "":
                del column["unit"]
        return _INTRODUCTION + tomli_w.dumps(content)


def _has_many_digits(value: float) -> bool:
    return not math.isclose(value, float(f"{value:.7g}"), rel_tol=1e-12)


def read_schema(path: Path) -> Schema:
    try:
        return Schema(**tomllib.loads(read_small_text(path, "schema", megabytes=20)))
    except tomllib.TOMLDecodeError as error:
        problem = str(error)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".lstrip(": ")
    raise InputError(f"{path} is not a valid schema: {problem}. --save-schema writes one to edit.")
