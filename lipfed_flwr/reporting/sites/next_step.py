"""What to do about the answer, as a sentence and a command. Capitals are for the user to fill in."""

import json
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lipfed_flwr.config import catalog
from lipfed_flwr.config.audit import READING
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.flags import HOW_IT_IS_SAVED
from lipfed_flwr.config.sections import DataSettings, ReportSettings
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.reporting.sites.answer import Answer

# From the measurements in docs/choosing.md: levelup is for sites that differ by added noise.
METHODS_TO_TRY = "local,fedavg,adapt"
METHODS_FOR_NOISE = "fedavg,adapt,levelup"
_COMPARE = "To see whether other ways of training do better, compare them."
_CHECK_CODING = "Check how the labels and outputs are coded, correct them, and repeat this."
_ADAPT = "A site that is served worse can adapt the model to its own data."
_FOR_A_RUN: tuple[str, ...] = (
    "label",
    "label-threshold",
    "client-column",
    "positive",
    "group-by",
    "id-column",
)
_FOR_A_RUN += ("accept", "min-gap", "min-subgroup-size", "hide-below", *map(spelled, READING))
_NOT_INHERITED = {"accept": None, "sheet": None, "threshold": None}
_FIELDS = DataSettings.model_fields | ReportSettings.model_fields
_DEFAULTS = {spelled(name): field.default for name, field in _FIELDS.items()}
_DEFAULTS["hide-below"] = catalog.FEWEST_PEOPLE


class NextStep(NamedTuple):
    text: str
    command: str


def after_audit(
    answer: Answer, summary: Mapping[str, Any], run: Mapping[str, Any] | None
) -> NextStep:
    """`run` holds the settings of the run that was audited, if one was."""
    settings, analysis = summary["settings"], answer.analysis
    source, at_clients = summary["data"] or "SCORES.csv", _has_faults(answer)

    usual = _DEFAULTS | (
        {n: v for n, v in run.items() if v != "auto"} | _NOT_INHERITED if run else {}
    )
    own = {name: value for name, value in settings.items() if value != usual.get(name)}
    # Other data must be checked for the model's own rows.
    elsewhere = own | {"accept": _without("trained-on", own.get("accept"))}

    def again(data: str = source, **changes: Any) -> str:
        given = (own if data == source else elsewhere) | changes
        if "round" in summary:  # the user's own Flower app
            given = (
                {"labels": summary["labels"]}
                | given
                | dict.fromkeys(["label", "client-column", "score"])
            )
            words = (f"{n.replace('-', '_')}={v!r}" for n, v in given.items() if v is not None)
            start = f"strategy, rounds={summary['round']}"
            return f"Audited({', '.join([start, *words])})"
        if summary.get("deployed"):
            given = own | changes | {"num-clients": len(analysis.layout.clients)}
            pairs = (f"{n}={_toml(v)}" for n, v in given.items() if v is not None)
            return shlex.join(["flwr", "run", ".", "--run-config", " ".join(pairs)])
        if run:
            return _command("audit", summary["run"], data=data, site=summary.get("site"), **given)
        return _command("audit", data, **given)

    if answer.reversed or analysis.reversed:
        return NextStep(
            _CHECK_CODING,
            again("CORRECTED_DATA", accept=_without("reversed-", elsewhere["accept"])),
        )
    if summary.get("falls"):
        text = "Find out how this data differs from the run's, and correct it or train on data like it."
        return NextStep(text, again("CORRECTED_DATA"))
    can_move = analysis.layout.scale.gives_probabilities and not settings.get("prediction")
    if can_move and _misses_one_label(answer):
        text = "Choose the threshold at which the model will be used, and audit it there."
        return NextStep(text, again(**_even_threshold(answer, is_free=bool(run))))
    if analysis.causes and analysis.layout.is_binary and analysis.evidence.bins is None:
        return NextStep("Add the model's probabilities, to learn the cause.", again(score="COLUMN"))
    if at_clients or analysis.findings.in_categories:
        if run and at_clients and _can_adapt(run, summary):
            text = f"{_advice(answer, _ADAPT)} SITE_DATA is that site's labelled data."
            kept = {spelled(n): elsewhere.get(spelled(n)) for n in ("accept", *HOW_IT_IS_SAVED)}
            kept |= {"data": "SITE_DATA", "out": "SITE.safetensors"}
            return NextStep(text, _command("adapt", summary["run"], **kept))
        columns = {name: elsewhere.get(name) for name in _FOR_A_RUN}
        if run:
            return _compare(answer, Path(summary["run"]), run, data="ALL_SITES_DATA", **columns)
        command = _command(
            "compare", dataset="table", data="TRAINING_DATA", **columns, methods=METHODS_TO_TRY
        )
        return NextStep(
            f"{_advice(answer)} TRAINING_DATA is a table of the model's inputs.", command
        )
    if analysis.wrong_slopes:
        text = "Have the model's probabilities recalibrated before they are read as risks, and audit those."
        return NextStep(text, again("NEW_DATA"))
    if not analysis.layout.attributes and (not run or run["dataset"] == "table"):
        text = "The model can suit every site and still fail a group of people. Audit by sex or age too."
        return NextStep(text, again(**{"group-by": "COLUMN"}))
    text = "Audit again when there are more cases, or when the model or a site changes."
    return NextStep(text, again("NEW_DATA"))


def after_run(answer: Answer, path: Path, settings: Mapping[str, Any]) -> NextStep:
    findings, dataset = answer.analysis.findings, catalog.DATASETS[settings["dataset"]]
    if answer.reversed:
        accept = _without("reversed-", settings["accept"]) or "auto"
        data = None if dataset.is_public or dataset.is_function else "CORRECTED_DATA"
        file, out = str(path / "settings.toml"), f"{path}-corrected"
        return NextStep(_CHECK_CODING, _command("run", file, data=data, accept=accept, out=out))
    if _has_faults(answer) or findings.in_categories or dataset.is_public or dataset.is_function:
        return _compare(answer, path, settings)
    return audit_elsewhere(path, settings, answer.summary["given"])


def audit_elsewhere(path: Path, settings: Mapping[str, Any], given: Collection[str]) -> NextStep:
    kept = {name: settings[name] for name in ("accept", "sheet") if name in given}
    text = "Before the model is used on a new site or on later cases, audit it there."
    return NextStep(text, _command("audit", str(path), data="NEW_DATA", **kept))


def _compare(answer: Answer, path: Path, settings: Mapping[str, Any], **changes: Any) -> NextStep:
    is_elsewhere = (
        answer.summary["deployed"] and not catalog.DATASETS[settings["dataset"]].is_public
    )
    if is_frame(settings["data"]) or is_elsewhere:  # the run's folder cannot name it
        changes.setdefault("data", "TRAINING_DATA")
    is_private, holds_out = (settings[n] != "auto" for n in ("dp-model-epsilon", "hold-out-sites"))
    methods = METHODS_TO_TRY if settings["noise-std"] == "auto" or is_private else METHODS_FOR_NOISE
    # Held-out sites have no model of their own, and a site's own class weights are not private.
    if holds_out or (is_private and settings["class-weight"] == "balanced"):
        methods = methods.removeprefix("local,")
    if catalog.is_exact(settings["method"]):
        methods += ",regression,mixed"
    command = _command(
        "compare", str(path / "settings.toml"), **changes, methods=methods, out=f"{path}-compared"
    )
    return NextStep(_advice(answer), command)


def _has_faults(answer: Answer) -> bool:
    has_gaps = bool(answer.analysis.findings.at_clients) and not answer.is_all_case_mix
    return has_gaps or answer.analysis.has_spread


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


def _even_threshold(answer: Answer, is_free: bool) -> dict[str, str]:
    """For calibrated scores, the prevalence weighs the two labels' errors alike.

    A threshold needs a positive label: the one that the scores are for or, if `is_free`, the rarer.
    """
    layout, counts = answer.analysis.layout, answer.analysis.overall.by_label.count.sum(axis=0)
    is_doubtful = answer.terms.is_positive_doubtful
    positive = int(counts.argmin()) if is_doubtful and is_free else layout.positive
    named = {"positive": layout.labels[positive]} if is_doubtful else {}
    return named | {"threshold": f"{layout.scale.from_unit(counts[positive] / counts.sum()):.2g}"}


def _without(code: str, accept: str | None) -> str | None:
    kept = [entry for entry in split_list(accept) if not entry.startswith((code, "auto"))]
    return DataSettings.model_validate({"accept": kept, "hide_below": 0}).accept or None


def _toml(value: Any) -> str:
    """Flower ends a value at the first quotation mark, even an escaped one."""
    text = json.dumps(value, ensure_ascii=False)
    return '"' + text[1:-1].replace('\\"', "\\u0022") + '"' if isinstance(value, str) else text


def _command(name: str, *paths: str, **flags: Any) -> str:
    """A leading dash would make a flag of a path or a value."""
    words = [f"./{path}" if path.startswith("-") else path for path in paths]
    for flag, value in ((flag, str(value)) for flag, value in flags.items() if value is not None):
        words += [f"--{flag}={value}"] if value.startswith("-") else [f"--{flag}", value]
    return shlex.join(["lipfed", name, *words])
