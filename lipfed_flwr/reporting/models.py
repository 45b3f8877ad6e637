"""What a run fitted: an exact method's equation, a threshold, and each site's own model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.text import MISSING, percent
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.reporting.document import Table
from lipfed_flwr.reporting.words import figure_text
from lipfed_flwr.storage.stored_run import StoredRun

_MOST_TERMS_IN_A_LINE = 25


def equation_table(run: StoredRun) -> Table | None:
    if not (fit := run.summary.get("fit")):
        return None
    names, rows = [name for name in ("label", "term") if name in run.coefficients], []
    for row in run.coefficients.to_dict("records"):
        figures = (f"{row[name]:.4g}" for name in ("estimate", "se", "odds_ratio"))
        interval = f"{row['low']:.4g} to {row['high']:.4g}"
        rows.append([*(row[name] for name in names), *figures, interval])
    header = [*map(str.title, names), "Estimate", "Standard error", "Odds ratio", "95% interval"]
    caption = " ".join([_equation(run), *_notes(run, fit)])
    return Table(caption, header, rows, len(names), most_in_terminal=60)


def _equation(run: StoredRun) -> str:
    table, labels = run.coefficients, run.task.labels
    terms = "the intercept plus each term times its estimate"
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


def site_models_table(run: StoredRun) -> Table | None:
    sites: dict[str, Any] = run.summary.get("site_models", {})
    columns: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for site in sites.values() for name in site["notes"]):
        title = name[:1].upper() + name[1:]
        columns[title] = [_value_text(site["notes"].get(name)) for site in sites.values()]
    if len(run.task.labels) == 2 and len(set(own := cut_offs(run).values())) > 1:
        columns["Own threshold"] = [*map(_value_text, own)]
    caption = "What each site took for its own model."
    if any("gained" in site for site in sites.values()):
        for name in ("gained", "missed"):
            columns[f"Cases {name}"] = [_cases(site.get(name, {})) for site in sites.values()]
        caption += (
            f" Gained and missed are the {run.summary['evaluated_on']} cases, by true label, that the "
            "site's offsets turned right and turned wrong. Offsets change no probability."
        )
    return Table.of(caption, {"Site": [*sites]} | columns) if columns else None


def cut_offs(run: StoredRun) -> dict[str, float]:
    """Return the probability from which each site's own model predicts the positive label."""
    found = {}
    for name, site in run.summary.get("site_models", {}).items():
        offset = site["notes"].get("offset", 0)
        offsets = np.array([0, 0 if isinstance(offset, str) else offset])
        found[name] = SiteModel(offsets=offsets, threshold=site.get("threshold")).cut_off(1)
    return found


def threshold_text(run: StoredRun) -> str:
    layout, setting = run.evidence.layout, run.setting("threshold")
    used = [*cut_offs(run).values()] or [run.summary["threshold"]]
    low, high = min(used), max(used)
    text = f"A case counts as '{layout.labels[layout.positive]}' from a probability of "
    text += _value_text(low) + (f" to {_value_text(high)}, by site." if low < high else ".")
    if not isinstance(setting, str):
        return text
    aim = float(setting.partition("=")[2])
    found = run.evidence.for_pooling.by_label[:, layout.positive].sum()
    text += f" That was fitted on training rows, for a sensitivity of {percent(aim)}."
    if found.count:
        reached = Figure.of_share(found.value, found.size)
        text += f" On the {run.summary['evaluated_on']} rows it is {figure_text('tpr', reached)}."
        if reached.high < aim:
            text += " That misses the aim: the model does better on rows that it was trained on."
    return text


def _value_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):  # a threshold just under 1 must not read as 1
        return f"{value:.{9 if 0.999 < value < 1 else 3}g}"
    return MISSING if value is None else str(value)


def _cases(by_label: Mapping[str, int | None]) -> str:
    """A count under `hide-below` is None."""
    each = (f"{n or 'at most a few'} of '{label}'" for label, n in by_label.items() if n != 0)
    return ", ".join(each) or "none"
