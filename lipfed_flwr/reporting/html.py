"""Filling the HTML templates, which escape every name."""

from collections import defaultdict
from typing import Any

import pandas as pd
from jinja2 import DictLoader, Environment, StrictUndefined

from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.text import is_missing, percent
from lipfed_flwr.reporting.comparison import AnySweep
from lipfed_flwr.reporting.joining import joining_table, site_gains
from lipfed_flwr.reporting.sites import templates
from lipfed_flwr.reporting.sites.terms import Terms
from lipfed_flwr.reporting.tables import differences_table, summary_table
from lipfed_flwr.reporting.templates import TEMPLATES
from lipfed_flwr.reporting.tuning import plan_lines, trials_table
from lipfed_flwr.reporting.verdict import sweep_verdict

# From pale (served badly) to dark blue (served well): one hue, so it suits any colour vision.
HEAT_COLOURS = ((255, 250, 235), (8, 62, 128))
DARK_FROM = 0.62

_ENVIRONMENT = Environment(
    loader=DictLoader(TEMPLATES | templates.TEMPLATES), autoescape=True, undefined=StrictUndefined
)


def render(template: str, **context: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(**context)


def sweep_context(sweep: AnySweep) -> dict[str, Any]:
    datasets = dict.fromkeys(table["dataset"] for table in sweep.layout.settings.values())
    return {
        "title": f"Comparison on {listing(datasets)}",
        "verdict": sweep_verdict(sweep),
        "warnings": _sweep_warnings(sweep),
        "summary": summary_table(sweep.variants),
        "differences": differences_table(sweep.paired),
        "joining": joining_table(site_gains(sweep.variants)),
        "chosen": trials_table(sweep.tuning, only_chosen=True),
        "trials": trials_table(sweep.tuning),
        "searched": plan_lines(sweep.tuning) if sweep.tuning else [],
    }


def _sweep_warnings(sweep: AnySweep) -> list[str]:
    """Return each warning and failure once, with the runs that it concerns."""
    concerned = defaultdict(list)
    trained = {slot.folder.as_posix() for slot in sweep.layout.trained_slots()}
    runs = {name: run for name, run in sweep.runs.items() if name in trained}
    for name, run in runs.items():
        for warning in run.summary["warnings"]:
            concerned[warning].append(name)
        if run.status == "failed":
            concerned[run.summary["error"]].append(name)
    return [
        text if len(names) == len(runs) else f"{listing(names, most=4)}: {text}"
        for text, names in concerned.items()
    ] + _mismatches(sweep)


def _mismatches(sweep: AnySweep) -> list[str]:
    """A sweep that was continued later may pair runs that are not alike."""
    seen: dict[tuple[str, object], set[str]] = defaultdict(set)
    for variant in sweep.variants:
        for seed, run in variant.runs.items():
            seen["software versions", None].add(str(run.summary["versions"]))
            seen["devices", str(variant.varied)].add(str(run.summary["device"]))
            seen["data", (str(variant.varied), seed)].add(
                f"{run.task!r}{run.counts.count.tolist()}"
            )
    differing = dict.fromkeys(what for (what, _), values in seen.items() if len(values) > 1)
    return [
        f"The runs differ in their {what}. Repeat the sweep in a new folder." for what in differing
    ]


def heat_map(subgroups: pd.DataFrame, terms: Terms) -> dict[str, Any]:
    """Lay out a table of subgroups as coloured cells, with clients as rows."""
    judged = subgroups.loc[subgroups["judged"], "tpr"]
    rows, lowest, layout = defaultdict(list), judged.min(), terms.layout
    sites = {name: terms.site(client) for client, name in enumerate(layout.clients)}
    for cell in subgroups.to_dict("records"):
        tpr, is_judged = cell["tpr"], cell["judged"]
        interval = f"{100 * cell['low']:.0f} to {100 * cell['high']:.0f}"
        cases = "" if is_missing(cell["count"]) else f" of {cell['count']:.0f} cases"
        rows[sites.get(cell["client"], cell["client"])].append(
            {
                "text": "-" if is_missing(tpr) else f"{100 * tpr:.0f}",
                "interval": "" if is_missing(cell["low"]) else interval,
                "hover": percent(tpr) + cases,
                "style": _heat_style(tpr) if is_judged else "",
                "kind": "small" if not is_judged else "worst" if tpr == lowest else "",
            }
        )
    names = {name: terms.group(group) for group, name in enumerate(layout.groups)}
    groups = [names.get(name, name) for name in dict.fromkeys(subgroups["group"])]
    return {"groups": groups, "rows": dict(rows), "has_small": len(judged) < len(subgroups)}


def _heat_style(tpr: float) -> str:
    channels = (round(low + tpr * (high - low)) for low, high in zip(*HEAT_COLOURS, strict=True))
    background = "".join(f"{channel:02x}" for channel in channels)
    return f"background:#{background};color:{'#fff' if tpr > DARK_FROM else '#000'}"
