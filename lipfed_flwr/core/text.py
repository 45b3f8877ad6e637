"""Numbers as people read them, and users' names as text that no spreadsheet will execute."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MISSING = "n/a"
METRIC_TITLES = {
    "accuracy": "Accuracy",
    "subgroup_discrepancy": "Subgroup discrepancy",
    "group_discrepancy": "Group discrepancy",
    "worst_client_accuracy": "Worst client",
    "worst_subgroup_tpr": "Worst subgroup",
}
_PLAIN_NUMBER = re.compile(r"-\d+(\.\d+)?")


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def figures_in(row: Mapping[Any, Any]) -> dict[str, float]:
    """Return the numbers that a row of `rounds.csv` has for its round."""
    numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
    return {k: float(v) for k, v in numbers.items() if k != "round" and not is_missing(v)}


def percent(value: float | None) -> str:
    return MISSING if is_missing(value) else f"{value:.1%}"


def number(value: float | None) -> str:
    return MISSING if is_missing(value) else f"{value:.3f}"


def metric_text(metric: str, value: float | None) -> str:
    return number(value) if metric.endswith("discrepancy") else percent(value)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def defuse(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    is_risky = text.startswith(tuple("=+-@\t\r'")) and not _PLAIN_NUMBER.fullmatch(text)
    return "'" + text if is_risky else text


def undefused(cell: str) -> str | None:
    return cell.removeprefix("'") or None


def csv_text(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> str:
    """Return CSV with missing values left empty, and all text defused."""

    def cell(value: Any) -> Any:
        return defuse(value) if isinstance(value, str) else "" if is_missing(value) else value

    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(cell, columns))
    writer.writerows([cell(row.get(column)) for column in columns] for row in rows)
    return buffer.getvalue()


def frame_text(table: Any) -> str:
    """Return a DataFrame as `csv_text` does."""
    rows = (dict(zip(table, row, strict=True)) for row in table.itertuples(index=False))
    return csv_text(rows, list(table.columns))
