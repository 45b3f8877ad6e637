"""A sweep's tables, worded once and written as Markdown and LaTeX."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lipfed_flwr.core.text import METRIC_TITLES, MISSING, is_missing, number
from lipfed_flwr.metrics.intervals import Estimate
from lipfed_flwr.reporting.comparison import Difference, Variant, caveats, distinct

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class Table:
    """Cells of plain text. The first `name_columns` hold names, and the rest hold figures."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    name_columns: int = 1

    def markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            escaped = (re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell) for cell in cells)
            return f"| {' | '.join(escaped)} |\n"

        figures = len(self.header) - self.name_columns
        rule = "|" + "---|" * self.name_columns + "--:|" * figures + "\n"
        return line(self.header) + rule + "".join(map(line, self.rows)) + f"\n{self.caption}\n"

    def latex(self) -> str:
        def line(cells: Sequence[str]) -> str:
            escaped = ("".join(_LATEX.get(c, c) for c in cell) for cell in cells)
            signed = (re.sub(r"^-(?=\d)", "$-$", cell) for cell in escaped)
            return " & ".join(signed) + " \\\\\n"

        columns = ("l" * self.name_columns).ljust(len(self.header), "r")
        return (
            f"% {self.caption}\n% Needs \\usepackage{{booktabs}}.\n"
            f"\\begin{{tabular}}{{{columns}}}\n\\toprule\n{line(self.header)}\\midrule\n"
            f"{''.join(map(line, self.rows))}\\bottomrule\n\\end{{tabular}}\n"
        )


def summary_table(variants: Sequence[Variant]) -> Table:
    rows = [
        [variant.name, str(len(variant.runs))]
        + [estimate_text(metric, variant.estimate(metric)) for metric in METRIC_TITLES]
        + [number(variant.estimate("sampling_floor").mean)]
        for variant in distinct(variants)
    ]
    header = ["Method", "Seeds", *_titles("%"), "Sampling floor"]
    return Table(_caption("Last round", variants), header, rows)


def differences_table(differences: Sequence[Difference]) -> Table:
    rows = [
        [difference.variant.name, str(difference.changes["accuracy"].n)]
        + [estimate_text(metric, difference.changes[metric], sign="+") for metric in METRIC_TITLES]
        + ["<0.001" if difference.p_value < 0.001 else number(difference.p_value)]
        + [difference.levels_down]
        for difference in distinct(differences)
    ]
    variants = [
        variant
        for difference in differences
        for variant in (difference.variant, difference.baseline)
    ]
    caption = _caption("Each method minus FedAvg on the same seed", variants) + (
        " p is for the subgroup discrepancy: a paired test, adjusted by Holm's method. Levels "
        "down tells if the gap narrowed only, or mostly, because better subgroups got worse."
    )
    return Table(caption, ["Method", "Seeds", *_titles("points"), "p", "Levels down"], rows)


def subgroups_table(variants: Sequence[Variant]) -> Table:
    rows = [
        [
            variant.name,
            cell["client"],
            cell["group"],
            MISSING if is_missing(cell["count"]) else f"{cell['count']:.0f}",
        ]
        + [
            MISSING if is_missing(cell[c]) else f"{100 * cell[c]:.1f}"
            for c in ("tpr", "low", "high")
        ]
        + ["yes" if cell["judged"] else "missing" if _is_missing(variant, cell) else "too small"]
        for variant in distinct(variants)
        for cell in variant.subgroups.to_dict("records")
    ]
    caption = "Each subgroup's TPR. The 95% interval allows for the test examples and any seeds."
    header = ["Method", "Client", "Group", "Examples", "TPR (%)", "Low", "High", "Judged"]
    return Table(" ".join([caption, *caveats(variants)]), header, rows, name_columns=3)


def _is_missing(variant: Variant, cell: Mapping[Any, Any]) -> bool:
    return not cell["count"] and cell["client"] in variant.missing


def _titles(unit: str) -> list[str]:
    return [
        title if metric.endswith("discrepancy") else f"{title} ({unit})"
        for metric, title in METRIC_TITLES.items()
    ]


def _caption(what: str, variants: Sequence[Variant]) -> str:
    start = f"{what}: the mean over seeds, ± half its 95% interval, which allows for the finite test data."
    if all(len(variant.runs) == 1 for variant in variants):
        start = f"{what}. There is one seed, so there is no interval over seeds."
    return " ".join([start, *caveats(variants)])


def estimate_text(metric: str, estimate: Estimate, sign: str = "") -> str:
    scale, digits = (1, 3) if metric.endswith("discrepancy") else (100, 1)
    if is_missing(estimate.mean):
        return MISSING
    text = f"{scale * estimate.mean:{sign}z.{digits}f}"
    reach = scale * (estimate.high - estimate.mean)
    return text if is_missing(reach) else f"{text} ± {reach:.{digits}f}"
