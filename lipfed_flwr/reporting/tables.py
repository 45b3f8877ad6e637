"""A sweep's tables."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.text import METRIC_TITLES, MISSING, is_missing, number
from lipfed_flwr.metrics.intervals import Estimate, Figure
from lipfed_flwr.reporting.comparison import (
    Difference,
    Variant,
    are_crowds,
    distinct,
    missing_from,
    obstacle,
    titles_for,
)
from lipfed_flwr.reporting.document import Cell, Table, Text
from lipfed_flwr.reporting.sites.pictures import forest_column
from lipfed_flwr.reporting.words import CROWD_TITLES, headline_metrics

# Each figure's title, and its short one.
_TITLES = {
    "accuracy": ("Accuracy", "Acc."),
    "subgroup_discrepancy": ("Subgroup discrepancy", "Subgr. disc."),
    "group_discrepancy": ("Group discrepancy", "Group disc."),
    "worst_client_accuracy": ("Worst client", "Worst cl."),
    "worst_subgroup_tpr": ("Worst subgroup", "Worst subgr."),
    "sampling_floor": ("Sampling floor", "Floor"),
    "accuracy_spread": ("Spread beyond chance", "Spread"),
    "worst_tenth_accuracy": ("Worst tenth of sites", "Worst tenth"),
    "worst_tenth_by_chance": ("Worst tenth by chance", "By chance"),
    "worst_group_tpr": ("Worst group", "Worst gr."),
    "auc": ("AUC", "AUC"),
    "equalized_odds_difference": ("Equalised odds, by {}", "EO, {}"),
    "demographic_parity_difference": ("Demographic parity, by {}", "DP, {}"),
}
_Estimates = Sequence[Mapping[str, Estimate]]


def results_picture(variants: Sequence[Variant], differences: Sequence[Difference]) -> Table:
    variants, is_crowd = distinct(variants), are_crowds(variants)
    columns: dict[Text, Sequence[Text]] = {"Method": [variant.name for variant in variants]}
    for metric in headline_metrics(is_crowd) if variants else ():
        estimates = [variant.estimate(metric) for variant in variants]
        figures = [Figure(each.mean, *each.clipped(0)) for each in estimates]
        cells = _cells(metric, variants, estimates, _levelled_down(differences))
        is_gap = metric == "subgroup_discrepancy"
        floor = variants[0].estimate("sampling_floor").mean if is_gap else math.nan
        meaning = "Lower is better. Dashed: sampling alone." if is_gap else "Higher is better."
        title, bars = forest_column(
            _title(metric, "%").text, metric, figures, cells, floor, meaning
        )
        columns[title] = bars
    return Table.of(_mean_of("Last round", variants), columns, kind="forest", most_in_terminal=60)


def summary_table(variants: Sequence[Variant], differences: Sequence[Difference]) -> Table:
    variants, metrics = distinct(variants), titles_for(variants)
    floor = "worst_tenth_by_chance" if are_crowds(variants) else "sampling_floor"
    estimates = [{metric: variant.estimate(metric) for metric in metrics} for variant in variants]
    columns = _names(variants) | {"Seeds": [str(len(variant.runs)) for variant in variants]}
    columns |= _columns(metrics, variants, estimates, _levelled_down(differences))
    floors = (Estimate(1, variant.estimate(floor).mean) for variant in variants)
    columns[_title(floor, "%")] = [estimate_text(floor, each) for each in floors]
    return Table.of(_mean_of("Last round", variants), columns)


def differences_table(differences: Sequence[Difference], metrics: Collection[str] = ()) -> Table:
    found = distinct(differences)
    variants, is_crowd = [each.variant for each in found], all(each.is_crowd for each in found)
    columns = _names(variants) | {"Seeds": [str(each.seeds) for each in found]}
    metrics = metrics or (CROWD_TITLES if is_crowd else METRIC_TITLES)
    columns |= _columns(
        metrics, variants, [each.changes for each in found], _levelled_down(found), "+"
    )
    p_values = (each.worst_p_value if is_crowd else each.p_value for each in found)
    columns["p"] = ["<0.001" if p < 0.001 else number(p) for p in p_values]
    caption = _mean_of("Each method minus FedAvg on the same seed", variants) + (
        f" p is for the {'worst tenth' if is_crowd else 'subgroup discrepancy'}: a paired test, "
        "adjusted by Holm's method."
    )
    if not is_crowd:
        columns["Levels down"] = [each.levels_down for each in found]
        caption += (
            " Levels down tells if it narrowed only, or mostly, as better subgroups got worse."
        )
    return Table.of(caption, columns, most_in_terminal=60)


def fairness_table(variants: Sequence[Variant]) -> Table:
    """Of up to ten sites, the worst tenth is the worst client, which the results have."""
    variants, metrics = distinct(variants), {}
    for variant in variants:
        for metric, estimate in variant.fairness.items():
            is_new = metric != "worst_tenth_accuracy" or len(variant.first.task.clients) > 10
            if is_new and (":" in metric or not variant.is_crowd) and not is_missing(estimate.mean):
                metrics[metric] = True
    caption = _mean_of("Last round", variants)
    if metrics.keys() - {"worst_tenth_accuracy"}:
        caption += (
            " Equalised odds is the widest gap in sensitivity or specificity, and demographic parity "
            "that in the share of cases flagged. Right risks have both gaps where the cases differ."
        )
    columns = _columns(metrics, variants, [variant.fairness for variant in variants])
    return Table.of(caption, _names(variants) | columns if metrics else {})


def held_out_table(variants: Sequence[Variant]) -> Table:
    apart = [variant for variant in distinct(variants) if variant.held_out]
    is_crowd = all(CROWD_TITLES.keys() <= variant.held_out.keys() for variant in apart)
    metrics = [*(CROWD_TITLES if is_crowd else METRIC_TITLES), "auc"]
    columns = _columns(metrics, apart, [variant.held_out for variant in apart])
    caption = _mean_of("The global model at the sites that did not train", variants)
    return Table.of(caption, _names(apart) | columns)


def subgroups_table(variants: Sequence[Variant]) -> Table:
    rows = []
    for variant in distinct(variants):
        name, missing = name_cell(variant), missing_from([variant])
        for cell in variant.subgroups.to_dict("records"):
            texts = [MISSING if is_missing(cell["count"]) else f"{cell['count']:.0f}"]
            texts += (estimate_text("tpr", Estimate(1, cell[c])) for c in ("tpr", "low", "high"))
            is_absent = not cell["count"] and cell["client"] in missing
            judged = "yes" if cell["judged"] else "missing" if is_absent else "too small"
            rows.append([name, cell["client"], cell["group"], *texts, judged])
    caption = "Each subgroup's TPR. The 95% interval allows for the test examples and any seeds."
    header = ["Method", "Client", "Group", "Examples", "TPR (%)", "Low", "High", "Judged"]
    return Table(caption, header, rows, name_columns=3)


def name_cell(variant: Variant) -> Cell:
    """The short name has no module, and of each setting only the initials."""
    method = "+".join(part.rpartition(":")[2] for part in variant.method.split("+"))
    values = [
        f"{''.join(word[0] for word in name.split('-'))}={value}"
        for name, value in variant.varied.items()
        if name not in variant.ignored
    ]
    return Cell(variant.name, short=f"{method} ({', '.join(values)})" if values else method)


def _names(variants: Sequence[Variant]) -> dict[Text, Sequence[Text]]:
    cells = [name_cell(variant) for variant in variants]
    are_distinct = len({cell.short for cell in cells}) == len(cells)
    return {"Method": cells if are_distinct else [variant.name for variant in variants]}


def _levelled_down(differences: Sequence[Difference]) -> set[str]:
    return {each.variant.name for each in differences if each.levels_down == "only"}


def _columns(
    metrics: Collection[str],
    variants: Sequence[Variant],
    estimates: _Estimates,
    levelled_down: Collection[str] = (),
    sign: str = "",
) -> dict[Text, Sequence[Text]]:
    """With a `sign`, the estimates are changes."""
    columns: dict[Text, Sequence[Text]] = {}
    for metric in metrics:
        each = [own.get(metric, Estimate(0, math.nan)) for own in estimates]
        title = _title(metric, "points" if sign else "%")
        columns[title] = _cells(metric, variants, each, levelled_down, sign)
    return columns


def _cells(
    metric: str,
    variants: Sequence[Variant],
    estimates: Sequence[Estimate],
    levelled_down: Collection[str],
    sign: str = "",
) -> list[Cell]:
    """Mark the best of those on the same data, as rounded. A change has to beat no change too."""
    cells = [Cell(estimate_text(metric, each, sign)) for each in estimates]
    is_gap = metric.partition(":")[0].endswith(("discrepancy", "difference", "spread"))
    rivals: dict[str, dict[int, float]] = {}
    for row, variant in enumerate(() if obstacle(variants) else variants):
        if not is_missing(mean := estimates[row].mean):
            data = [
                v
                for k, v in variant.varied.items()
                if k.replace("-", "_") in DataSettings.model_fields
            ]
            is_out = is_gap and variant.name in levelled_down
            score = -math.inf if is_out else round(-mean if is_gap else mean, 3)
            rivals.setdefault(str(data), {-1: 0} if sign else {})[row] = score
    for scores in rivals.values():
        best = [row for row, score in scores.items() if score == max(scores.values())]
        if len(best) < len(scores) and -1 not in best:
            cells = [replace(c, is_best=True) if row in best else c for row, c in enumerate(cells)]
    return cells


def _title(metric: str, unit: str) -> Cell:
    name, _, column = metric.partition(":")
    title, short = (text.format(column or "site") for text in _TITLES[name])
    unit = "" if _is_plain(metric) else f" ({unit})"
    return Cell(title + unit, short=short + unit.replace("points", "pt"))


def _is_plain(metric: str) -> bool:
    return metric.partition(":")[0].endswith(("discrepancy", "floor", "difference", "auc", "loss"))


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
