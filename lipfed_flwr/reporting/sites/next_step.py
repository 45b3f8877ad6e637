"""What to do about the answer, as a sentence and a command. Capitals are for the user to fill in."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.sections import DataSettings, ReportSettings
from lipfed_flwr.reporting.sites.answer import Answer

# From the measurements in docs/choosing.md: levelup is for sites that differ by added noise.
METHODS_TO_TRY = "local,fedavg,adapt"
METHODS_FOR_NOISE = "fedavg,adapt,levelup"
_COMPARE = "To see whether other ways of training do better, compare them."
_ADAPT = "A site that is served worse can adapt the model to its own data."
_COLUMNS = ("label", "label-threshold", "client-column", "positive", "group-by")
_FIELDS = DataSettings.model_fields | ReportSettings.model_fields
_DEFAULTS = {spelled(name): field.default for name, field in _FIELDS.items()}


class NextStep(NamedTuple):
    text: str
    command: str


def after_audit(
    answer: Answer, summary: Mapping[str, Any], run: Mapping[str, Any] | None
) -> NextStep:
    """`run` holds the settings of the run that was audited, if one was."""
    settings, analysis = summary["settings"], answer.analysis
    source, at_clients = summary["data"] or "SCORES.csv", analysis.findings.at_clients

    def again(data: str = source, **changes: str) -> str:
        if "round" in summary:  # the user's own Flower app
            words = (f"{n.replace('-', '_')}={v!r}" for n, v in changes.items() if n != "score")
            return f"Audited({', '.join(['strategy, rounds=ROUNDS', *words])})"
        if summary.get("deployed"):
            pairs = (f"{name}={json.dumps(value)}" for name, value in (settings | changes).items())
            return shlex.join(["flwr", "run", ".", "--run-config", " ".join(pairs)])
        start = [summary["run"], "--data", data] if run else [data]
        own = {n: v for n, v in settings.items() if v != (run or _DEFAULTS).get(n)}
        return _command("audit", *start, **own | changes)

    if _misses_one_label(answer) and not settings.get("prediction"):
        text = "Choose the threshold at which the model will be used, and audit it there."
        return NextStep(text, again(threshold=_prevalence(answer)))
    if at_clients and analysis.layout.is_binary and analysis.evidence.bins is None:
        return NextStep("Add the model's probabilities, to learn the cause.", again(score="COLUMN"))
    if at_clients or analysis.findings.in_categories:
        if run and at_clients and _can_adapt(run, summary):
            text = f"{_advice(answer, _ADAPT)} SITE_DATA is that site's labelled data."
            return NextStep(
                text, _command("adapt", summary["run"], data="SITE_DATA", out="SITE.safetensors")
            )
        if run:
            return _compare(answer, Path(summary["run"]), run, data="ALL_SITES_DATA")
        columns = {name: settings[name] for name in _COLUMNS if name in settings}
        command = _command(
            "compare", dataset="table", data="TRAINING_DATA", **columns, methods=METHODS_TO_TRY
        )
        return NextStep(
            f"{_advice(answer)} TRAINING_DATA is a table of the model's inputs.", command
        )
    if not analysis.layout.attributes and (not run or run["dataset"] == "table"):
        text = "Sites can be alike while groups of people are not. Audit by sex or age too."
        return NextStep(text, again(**{"group-by": "COLUMN"}))
    text = "Audit again when there are more cases, or when the model or a site changes."
    return NextStep(text, again("NEW_DATA"))


def after_run(answer: Answer, path: Path, settings: Mapping[str, Any]) -> NextStep:
    findings, dataset = answer.analysis.findings, catalog.DATASETS[settings["dataset"]]
    if findings.at_clients or findings.in_categories or dataset.is_public or dataset.is_function:
        return _compare(answer, path, settings)
    text = "Before the model is used on a new site or on later cases, audit it there."
    return NextStep(text, _command("audit", str(path), data="NEW_DATA"))


def _compare(answer: Answer, path: Path, settings: Mapping[str, Any], **changes: str) -> NextStep:
    methods = METHODS_TO_TRY if settings["noise-std"] == "auto" else METHODS_FOR_NOISE
    command = _command(
        "compare", str(path / "settings.toml"), **changes, methods=methods, out=f"{path}-compared"
    )
    return NextStep(_advice(answer), command)


def _can_adapt(run: Mapping[str, Any], summary: Mapping[str, Any]) -> bool:
    is_own_data = not catalog.DATASETS[run["dataset"]].is_public
    return is_own_data and run["method"] != "local" and not summary.get("deployed")


def _advice(answer: Answer, last: str = _COMPARE) -> str:
    analysis, sentences = answer.analysis, []
    causes = {cause.name for cause in analysis.causes.values()}
    if any(answer.warnings_about(found.client) for found in analysis.causes):
        sentences.append("First check the data of the sites that have warnings.")
    if "threshold" in causes:
        sentences.append(
            "Decide with each site whether to move its threshold, which trades missed cases for "
            "false alarms. adapt can fit that move."
        )
    if analysis.findings.in_categories:
        sentences.append("Decide whether the gap between groups of people is clinically justified.")
    return " ".join([*sentences, last])


def _misses_one_label(answer: Answer) -> bool:
    return bool(answer.analysis.usual_prediction()) and answer.analysis.pooled["auc"].low > 0.5


def _prevalence(answer: Answer) -> str:
    """For calibrated scores, this threshold weighs the two labels' errors alike."""
    counts = answer.analysis.evidence.by_label.count.sum(axis=0)
    return f"{counts[answer.analysis.layout.positive] / counts.sum():.2g}"


def _command(name: str, *words: str, **flags: Any) -> str:
    pairs = (word for flag, value in flags.items() for word in (f"--{flag}", str(value)))
    return shlex.join(["lipfed", name, *words, *pairs])
