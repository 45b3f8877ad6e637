"""A sweep's tables."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import pandas as pd

from lipfed_flwr.core.text import METRIC_TITLES, MISSING, is_missing, number
from lipfed_flwr.metrics.intervals import Estimate, Figure
from lipfed_flwr.reporting import comparison
from lipfed_flwr.reporting.comparison import AnySweep, Variant, are_crowds, distinct
from lipfed_flwr.reporting.document import Cell, Table, Text
from lipfed_flwr.reporting.sites.pictures import forest_column
from lipfed_flwr.reporting.words import CROWD_TITLES, TITLES, headline_metrics

_TITLES = TITLES | {"sampling_floor": "Sampling floor", "worst_tenth_by_chance": "By chance"}
_TITLES |= {"auc": "AUC", "equalized_odds_difference": "Equalised odds, by {}"}
_TITLES |= {"demographic_parity_difference": "Demographic parity, by {}"}
_SHORT = {"Accuracy": "Acc.", "ubgroup": "ubgr.", "discrepancy": "disc.", "Sampling floor": "Floor"}
_SHORT |= {" beyond chance": "", " of sites": "", "(points)": "(pt)"}
_SHORT |= {"Balanced accuracy": "Bal. acc.", " change": " ch."}
_SHORT |= {"Equalised odds, by": "EO,", "Demographic parity, by": "DP,"}
_Columns = dict[Text, Sequence[Text]]


def results_picture(sweep: AnySweep) -> Table | None:
    if not (variants := distinct(sweep.tested)):
        return None
    columns: _Columns = {"Method": [variant.name for variant in variants]}
    for metric in headline_metrics(are_crowds(variants)):
        estimates = [variant.estimate(metric) for variant in variants]
        figures = [Figure(each.mean, *each.clipped(0)) for each in estimates]
        cells = _cells(sweep, metric, variants, estimates)
        line, meaning = [math.nan], "Higher is better."
        if metric == "subgroup_discrepancy":
            line = [variant.estimate("sampling_floor").mean for variant in variants]
            meaning = "Lower is better. The dashed line is sampling alone."
        title, bars = forest_column(_title(metric).text, metric, figures, cells, line, meaning)
        columns[title] = bars
    return Table.of(
        _mean_of("At the end of training", variants), columns, kind="forest", most_in_terminal=60
    )


def summary_table(sweep: AnySweep) -> Table:
    variants = distinct(sweep.tested)
    metrics = comparison.titles_for(variants)
    estimates = [{metric: variant.estimate(metric) for metric in metrics} for variant in variants]
    columns = _names(variants) | {"Seeds": [str(len(variant.runs)) for variant in variants]}
    columns |= _columns(sweep, metrics, variants, estimates)
    floor = "worst_tenth_by_chance" if are_crowds(variants) else "sampling_floor"
    floors = (Estimate(1, variant.estimate(floor).mean) for variant in variants)
    columns[_title(floor)] = [estimate_text(floor, each) for each in floors]
    return Table.of(_mean_of("At the end of training", variants), columns)


def differences_table(sweep: AnySweep, is_brief: bool = False) -> Table:
    found = distinct(sweep.paired)
    variants, is_crowd = [each.variant for each in found], are_crowds(sweep.tested)
    metrics = headline_metrics(is_crowd) if is_brief else comparison.titles_for(sweep.tested)
    columns = _names(variants) | {"Seeds": [str(each.seeds) for each in found]}
    columns |= _columns(sweep, metrics, variants, [each.changes for each in found], "+")
    p_values = (each.worst_p_value if is_crowd else each.p_value for each in found)
    caption = _mean_of("Each method minus FedAvg on the same seed", variants)
    if any(each.seeds > 1 for each in found):
        columns["p"] = ["<0.001" if p < 0.001 else number(p) for p in p_values]
        tested = "worst tenth" if is_crowd else "subgroup discrepancy"
        caption += f" p is for the {tested}: a paired test, adjusted by Holm's method."
    if not is_crowd:
        columns["Levels down"] = [each.levels_down for each in found]
        caption += " A method levels down if its gap is smaller because the best sites got worse."
    return Table.of(caption, columns, most_in_terminal=60)


def fairness_table(sweep: AnySweep) -> Table:
    """Of up to ten sites, the worst tenth is the worst client, which the results have."""
    variants, metrics = distinct(sweep.tested), {}
    for variant in variants:
        for metric, estimate in variant.fairness.items():
            is_new = metric != "worst_tenth_accuracy" or len(variant.first.task.clients) > 10
            if is_new and (":" in metric or not variant.is_crowd) and not is_missing(estimate.mean):
                metrics[metric] = True
    caption = _mean_of("At the end of training", variants)
    if metrics.keys() - {"worst_tenth_accuracy"}:
        caption += (
            " Equalised odds is the widest gap in sensitivity or specificity, and demographic parity "
            "that in the share of cases flagged. Right risks have both gaps where the cases differ."
        )
    columns = _columns(sweep, metrics, variants, [variant.fairness for variant in variants])
    return Table.of(caption, _names(variants) | columns if metrics else {})


def held_out_table(sweep: AnySweep) -> Table:
    apart = [variant for variant in distinct(sweep.variants) if variant.held_out]
    is_crowd = all(CROWD_TITLES.keys() <= variant.held_out.keys() for variant in apart)
    metrics = [*(CROWD_TITLES if is_crowd else METRIC_TITLES), "auc"]
    columns = _columns(sweep, metrics, apart, [variant.held_out for variant in apart])
    caption = _mean_of("The global model at the sites that did not train", apart)
    return Table.of(caption, _names(apart) | columns)


def subgroups_table(sweep: AnySweep) -> Table:
    rows, variants = [], distinct(sweep.tested)
    for name, variant in zip(name_cells(variants), variants, strict=True):
        missing = comparison.missing_from([variant])
        for cell in variant.subgroups.to_dict("records"):
            texts = [MISSING if is_missing(cell["count"]) else f"{cell['count']:.0f}"]
            texts += (estimate_text("tpr", Estimate(1, cell[c])) for c in ("tpr", "low", "high"))
            is_absent = not cell["count"] and cell["client"] in missing
            judged = "yes" if cell["judged"] else "missing" if is_absent else "too small"
            rows.append([name, cell["client"], cell["group"], *texts, judged])
    caption = "Each subgroup's TPR. The 95% interval allows for the test examples and any seeds."
    header = ["Method", "Client", "Group", "Examples", "TPR (%)", "Low", "High", "Judged"]
    return Table(caption, header, rows, name_columns=3)


def name_cells(variants: Sequence[Variant]) -> list[Text]:
    """A short name has no module, and of each setting only the initials, unless two would be alike."""
    short = {}
    for variant in distinct(variants):
        method = "+".join(part.rpartition(":")[2] for part in variant.method.split("+"))
        values = [
            f"{''.join(word[0] for word in name.split('-'))}={value}"
            for name, value in variant.varied.items()
            if name not in variant.ignored
        ]
        short[variant.name] = f"{method} ({', '.join(values)})" if values else method
    are_distinct = len({*short.values()}) == len(short)
    return [Cell(v.name, short=short[v.name] if are_distinct else "") for v in variants]


def _names(variants: Sequence[Variant]) -> _Columns:
    return {"Method": name_cells(variants)}


def _columns(
    sweep: AnySweep,
    metrics: Iterable[str],
    variants: Sequence[Variant],
    estimates: Collection[Mapping[str, Estimate]],
    sign: str = "",
) -> _Columns:
    """With a `sign`, the estimates are changes."""
    columns: _Columns = {}
    for metric in metrics:
        each = [own.get(metric, Estimate(0, math.nan)) for own in estimates]
        columns[_title(metric, sign)] = _cells(sweep, metric, variants, each, sign)
    return columns


def _cells(
    sweep: AnySweep, metric: str, variants: Sequence[Variant], found: list[Estimate], sign: str = ""
) -> list[Cell]:
    """Mark the best of those on the same data, as rounded. A change has to be for the better."""
    if not found:
        return []
    scores = pd.Series([each.mean for each in found], dtype=float).round(3)
    if metric.partition(":")[0].endswith(("discrepancy", "difference", "spread")):
        is_levelled = pd.Series([variant.name for variant in variants]).isin(sweep.levelled_down)
        scores = -scores.mask(is_levelled, math.inf)
    rivals = scores.groupby([variant.data for variant in variants])
    is_best = scores == rivals.transform("max")
    is_best &= scores > (0 if sign else rivals.transform("min"))
    is_best &= not comparison.obstacle(sweep.variants)
    texts = (estimate_text(metric, each, sign) for each in found)
    return [Cell(text, is_best=best) for text, best in zip(texts, is_best, strict=True)]


def _title(metric: str, sign: str = "") -> Cell:
    name, _, column = metric.partition(":")
    unit = "" if _is_plain(name) else " (points)" if sign else " (%)"
    return title_cell(_TITLES[name] + unit, column or "site")


def title_cell(title: str, column: str = "") -> Cell:
    short = title
    for word, shorter in _SHORT.items():
        short = short.replace(word, shorter)
    return Cell(title.format(column), short=short.format(column))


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
