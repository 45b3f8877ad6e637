"""What a run's report must say of how its decisions are made: weights, threshold and site models."""

from collections.abc import Mapping
from typing import Any

from lipfed_flwr.core.text import MISSING, percent
from lipfed_flwr.metrics.intervals import Figure
from lipfed_flwr.reporting.tables import Table
from lipfed_flwr.storage.stored_run import StoredRun


def decision_lines(run: StoredRun) -> list[str]:
    if run.status != "completed":
        return []
    lines = _threshold(run)
    if run.summary.get("site_models"):
        where = "at its node" if run.summary["deployed"] else "in the run's folder"
        lines.append(f"Each site was scored with its own model, which is {where}.")
    if run.setting("class_weight") == "balanced":
        lines.append(
            "Training counted every label alike (class-weight), so the probabilities of rare labels "
            "are too high. Do not read them as risks."
        )
    return lines


def _threshold(run: StoredRun) -> list[str]:
    if (setting := run.setting("threshold")) is None:
        return []
    layout = run.evidence.layout
    sites = run.summary.get("site_models", {}).values()
    used = {site.get("threshold") for site in sites} or {run.summary["threshold"]}
    start = f"of {_shown(used.pop())}" if len(used) == 1 else "that each site chose for itself"
    text = f"A case counts as '{layout.labels[layout.positive]}' from a probability {start}"
    if any("gained" in site for site in sites):
        text += ", before the sites' offsets"
    if not isinstance(setting, str):
        return [f"{text}."]
    aim, found = float(setting.partition("=")[2]), run.evidence.by_label[:, layout.positive].sum()
    text += f". That was fitted on training rows, for a sensitivity of {percent(aim)}."
    if found.count:
        reached = Figure.of_share(found.value, found.size)
        text += (
            f" On the {run.summary['evaluated_on']} rows it is {percent(reached.value)} (95% interval "
            f"{percent(reached.low)} to {percent(reached.high)})."
        )
        if reached.high < aim:
            text += " That misses the aim: the model does better on rows that it was trained on."
    return [text]


def site_models_table(run: StoredRun) -> Table:
    """It has no rows if the sites have nothing to tell apart."""
    sites: dict[str, Any] = run.summary.get("site_models", {})
    columns: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for site in sites.values() for name in site["notes"]):
        title = name[:1].upper() + name[1:]
        columns[title] = [_shown(site["notes"].get(name)) for site in sites.values()]
    if len({site.get("threshold") for site in sites.values()}) > 1:
        columns["Own threshold"] = [_shown(site.get("threshold")) for site in sites.values()]
    caption = "What each site took for its own model."
    if any("gained" in site for site in sites.values()):
        for name in ("gained", "missed"):
            columns[f"Cases {name}"] = [_cases(site.get(name, {})) for site in sites.values()]
        caption += (
            f" Gained and missed are the {run.summary['evaluated_on']} cases, by true label, that the "
            "site's offsets turned right and turned wrong. Offsets change no probability."
        )
    rows = [list(row) for row in zip(sites, *columns.values(), strict=True)] if columns else []
    return Table(caption, ["Site", *columns], rows)


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.3g}" if isinstance(value, float) else MISSING if value is None else str(value)


def _cases(by_label: Mapping[str, int | None]) -> str:
    """A count under `hide-below` is None."""
    each = (f"{n or 'a few'} of '{label}'" for label, n in by_label.items() if n != 0)
    return ", ".join(each) or "none"
