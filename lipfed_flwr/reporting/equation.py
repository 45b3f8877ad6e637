"""The equation of a `regression` or `mixed` run, with its odds ratios."""

from typing import Any

import pandas as pd

from lipfed_flwr.reporting.tables import Table
from lipfed_flwr.storage.stored_run import StoredRun

_MOST_TERMS_IN_A_LINE = 25


def equation_table(run: StoredRun) -> Table:
    """It has no rows for a run of another method."""
    if not (fit := run.summary.get("fit")):
        return Table("", [], [])
    table = run.coefficients
    names = [name for name in ("label", "term") if name in table]
    rows = [
        [row[name] for name in names]
        + [f"{row[name]:.4g}" for name in ("estimate", "se", "odds_ratio")]
        + [f"{row['low']:.4g} to {row['high']:.4g}"]
        for row in table.to_dict("records")
    ]
    header = [*map(str.title, names), "Estimate", "Standard error", "Odds ratio", "95% interval"]
    caption = " ".join([_equation(run, table), *_notes(run, fit)])
    return Table(caption, header, rows, name_columns=len(names))


def _equation(run: StoredRun, table: pd.DataFrame) -> str:
    labels, terms = run.task.labels, "the intercept plus each term times its estimate"
    if len(labels) > 2:
        return f"A label's log-odds against '{labels[0]}' are {terms}."
    if len(table) <= _MOST_TERMS_IN_A_LINE:
        (_, intercept), *others = zip(table["term"], table["estimate"], strict=True)
        products = (f"{'-' if b < 0 else '+'} {abs(b):.4g} * [{term}]" for term, b in others)
        terms = " ".join([f"{intercept:.4g}", *products])
    positive = labels[run.evidence.layout.positive]
    return f"The probability of '{positive}' is 1 / (1 + exp(-z)), where z is {terms}."


def _notes(run: StoredRun, fit: dict[str, Any]) -> list[str]:
    columns = run.task.table.columns.values() if run.task.table else ()
    firsts = ", ".join(f"{column}={value}" for column, value in fit["compared_with"].items())
    notes = {
        "coefficients.csv has all the digits.": True,
        f"A value's term is 1 or 0, and is compared with {firsts}.": firsts,
        "A date counts in days since 1970.": any(rule.type == "date" for rule in columns),
        "A missing number counts as its mean in schema.toml.": any(
            rule.type != "category" and rule.missing for rule in columns
        ),
        "This is a typical site's equation. The sites' own intercepts vary around it with a "
        f"standard deviation of {fit['site_intercept_sd']:.2f}.": fit["site_intercept_sd"],
        "They have slopes of their own too, and all slopes are shrunk towards 0. For unshrunk odds "
        "ratios, set mixed-slopes to false.": fit["site_slope_sd"],
        "The errors allow for people with several rows.": fit["errors_by_person"],
    }
    return [note for note, applies in notes.items() if applies]
