"""Tables, worded once for every medium, and a sweep's own."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lipfed_flwr.core.text import METRIC_TITLES, MISSING, is_missing, number
from lipfed_flwr.metrics.intervals import Estimate
from lipfed_flwr.reporting.comparison import (
    Difference,
    Variant,
    are_crowds,
    caveats,
    distinct,
    missing_from,
    titles_for,
)
from lipfed_flwr.reporting.sites.crowd import CROWD_TITLES

# What tabulate's escapes leave out.
_LATEX = str.maketrans({"|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"})
_FAIRNESS = {
    "worst_tenth_accuracy": "Worst tenth of sites (%)",
    "equalized_odds_difference": "Equalised odds, by {}",
    "demographic_parity_difference": "Demographic parity, by {}",
}


@dataclass(frozen=True)
class Table:
    """Cells of plain text. The first `name_columns` hold names, and the rest hold figures."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    name_columns: int = 1

    def markdown(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)

        return f"{self._laid_out('pipe', escaped)}\n\n{escaped(self.caption)}\n"

    def latex(self) -> str:
        body = self._laid_out("latex_booktabs", str).translate(_LATEX)
        signed = re.sub(r"( & +)-(?=\d)", r"\1$-$", body)
        return f"% {self.caption}\n% Needs \\usepackage{{booktabs}}.\n{signed}\n"

    def _laid_out(self, style: str, escaped: Callable[[str], str]) -> str:
        from tabulate import tabulate  # an audit does without

        header, *rows = ([*map(escaped, row)] for row in (self.header, *self.rows))
        sides = ["left" if at < self.name_columns else "right" for at in range(len(header))]
        return tabulate(rows, header, style, disable_numparse=True, colalign=sides)


def summary_table(variants: Sequence[Variant]) -> Table:
    titles, floor = titles_for(variants), {"sampling_floor": "Sampling floor"}
    if are_crowds(variants):
        floor = {"worst_tenth_by_chance": "Worst tenth by chance"}
    rows = [
        [variant.name, str(len(variant.runs))]
        + [estimate_text(metric, variant.estimate(metric)) for metric in titles]
        + [estimate_text(name, Estimate(1, variant.estimate(name).mean)) for name in floor]
        for variant in distinct(variants)
    ]
    header = ["Method", "Seeds", *_titles(titles | floor, "%")]
    return Table(_caption("Last round", variants), header, rows)


def differences_table(differences: Sequence[Difference]) -> Table:
    variants = [variant for each in differences for variant in (each.variant, each.baseline)]
    titles, is_crowd, rows = titles_for(variants), are_crowds(variants), []
    for each in distinct(differences):
        p_value = each.worst_p_value if is_crowd else each.p_value
        rows.append(
            [each.variant.name, str(each.seeds)]
            + [estimate_text(metric, each.changes[metric], sign="+") for metric in titles]
            + ["<0.001" if p_value < 0.001 else number(p_value)]
            + ([] if is_crowd else [each.levels_down])
        )
    header = ["Method", "Seeds", *_titles(titles, "points"), "p"]
    caption = _caption("Each method minus FedAvg on the same seed", variants) + (
        f" p is for the {'worst tenth' if is_crowd else 'subgroup discrepancy'}: a paired test, "
        "adjusted by Holm's method."
    )
    if not is_crowd:
        header.append("Levels down")
        caption += " Levels down tells if the gap narrowed only, or mostly, because better"
        caption += " subgroups got worse."
    return Table(caption, header, rows)


def fairness_table(variants: Sequence[Variant]) -> Table:
    """Of up to ten sites, the worst tenth is the worst client, which the results have."""
    variants, titles = distinct(variants), {}
    for variant in variants:
        for metric, estimate in variant.fairness.items():
            name, _, column = metric.partition(":")
            is_new = name != "worst_tenth_accuracy" or len(variant.first.task.clients) > 10
            if is_new and (column or not variant.is_crowd) and not is_missing(estimate.mean):
                titles[metric] = _FAIRNESS[name].format(column or "site")
    rows = [
        [v.name, *(estimate_text(m, v.fairness.get(m, Estimate(0, math.nan))) for m in titles)]
        for v in variants
    ]
    caption = _mean_of("Last round", variants)
    if titles.keys() - {"worst_tenth_accuracy"}:
        caption += (
            " Equalised odds is the widest gap in sensitivity or specificity, and demographic parity "
            "that in the share of cases flagged. Right risks have both gaps where patients differ."
        )
    return Table(caption, ["Method", *titles.values()], rows if titles else [])


def held_out_means(variants: Sequence[Variant]) -> Table:
    apart = {variant.name: variant.held_out for variant in variants if variant.held_out}
    is_crowd = all(CROWD_TITLES.keys() <= each.keys() for each in apart.values())
    titles = (CROWD_TITLES if is_crowd else METRIC_TITLES) | {"auc": "AUC"}
    rows = [[name, *(estimate_text(m, each[m]) for m in titles)] for name, each in apart.items()]
    caption = _mean_of("The global model at the sites that did not train", variants)
    return Table(caption, ["Method", *_titles(titles, "%")], rows)


def subgroups_table(variants: Sequence[Variant]) -> Table:
    rows = []
    for variant in distinct(variants):
        for cell in variant.subgroups.to_dict("records"):
            texts = [
                _fixed(cell["count"], 0),
                *(_fixed(100 * cell[c], 1) for c in ("tpr", "low", "high")),
            ]
            is_absent = not cell["count"] and cell["client"] in missing_from([variant])
            judged = "yes" if cell["judged"] else "missing" if is_absent else "too small"
            rows.append([variant.name, cell["client"], cell["group"], *texts, judged])
    caption = "Each subgroup's TPR. The 95% interval allows for the test examples and any seeds."
    header = ["Method", "Client", "Group", "Examples", "TPR (%)", "Low", "High", "Judged"]
    return Table(" ".join([caption, *caveats(variants)]), header, rows, name_columns=3)


def _fixed(value: float, digits: int) -> str:
    return MISSING if is_missing(value) else f"{value:.{digits}f}"


def _titles(titles: dict[str, str], unit: str) -> list[str]:
    return [title if _is_plain(metric) else f"{title} ({unit})" for metric, title in titles.items()]


def _is_plain(metric: str) -> bool:
    return metric.partition(":")[0].endswith(("discrepancy", "floor", "difference", "auc", "loss"))


def _caption(what: str, variants: Sequence[Variant]) -> str:
    return " ".join([_mean_of(what, variants), *caveats(variants)])


def _mean_of(what: str, variants: Sequence[Variant]) -> str:
    if all(len(variant.runs) == 1 for variant in variants):
        return f"{what}. There is one seed, so there is no interval over seeds."
    return f"{what}: the mean over seeds, ± half its 95% interval, which allows for the finite test data."


def estimate_text(metric: str, estimate: Estimate, sign: str = "") -> str:
    scale, digits = (1, 3) if _is_plain(metric) else (100, 1)
    if is_missing(estimate.mean):
        return MISSING
    text = f"{scale * estimate.mean:{sign}z.{digits}f}"
    reach = scale * (estimate.high - estimate.mean)
    return text if is_missing(reach) else f"{text} ± {reach:.{digits}f}"
