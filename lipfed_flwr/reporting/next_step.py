"""What to do about the answer, as a few sentences and a command."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from lipfed_flwr.config import catalog
from lipfed_flwr.config.audit import READING
from lipfed_flwr.config.catalog import DEMONSTRATION, RULE
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.flags import HOW_IT_IS_SAVED
from lipfed_flwr.config.sections import DataSettings, ReportSettings
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.methods.declarations import OF_AN_EXACT_FIT, Regression
from lipfed_flwr.reporting.document import NextStep
from lipfed_flwr.reporting.words import Subject, doubted_sites, joined
from lipfed_flwr.storage.stored_run import StoredRun

_FOR_TABLES = ["mixed+adapt"]
_SEEDS = "0,1,2,3,4"
_WITHOUT_EFFECT = {"out", "engine", "device", "parallel-clients"}
_CHECK_CODING = "Check how the labels and outputs are coded, correct them, and repeat this."
# What a command needs, and the report cannot know.
_BLANKS = {
    "SCORES.csv": "your table, saved as a file",
    "TRAINING_DATA": "the data to train on, with the model's inputs",
    "SITE_DATA": "that site's labelled data",
    "COLUMN": "that column's name",
}
_FOR_A_RUN = ["label", "label-threshold", "client-column", "positive", "group-by", "id-column"]
_FOR_A_RUN += ["accept", "min-gap", "min-subgroup-size", "hide-below", *map(spelled, READING)]
_FIELDS = DataSettings.model_fields | ReportSettings.model_fields
_DEFAULTS = {spelled(name): field.default for name, field in _FIELDS.items()}
_DEFAULTS["hide-below"] = catalog.FEWEST_PEOPLE


def after_run(run: StoredRun, subject: Subject | None) -> NextStep:
    if subject and subject.reversed:
        accept = _without("reversed-", run.settings["accept"]) or "auto"
        flags = {"data": _training_data(run), "accept": accept, "out": f"{run.path}-corrected"}
        return _step(_CHECK_CODING, _command("run", run.path / "settings.toml", **flags))
    if run.settings["dataset"] == "sample" and {*run.summary["given"]} <= _WITHOUT_EFFECT:
        text = "This compares `lipfed` with the plain `fedavg`, where one of ten sites has faint images."
        return NextStep(f"{RULE} {text}", DEMONSTRATION)
    methods, method = methods_for(run), run.settings["method"]
    is_fine = subject and method in (*methods, "regression") and not _has_faults(subject)
    if subject and not (_is_own_data(run) and (method == methods[0] or is_fine)):
        return compare(run, run.path, _advice(subject))
    return fit_on_all_rows(run, run.path) if run.setting("folds") else use(run, run.path)


def methods_for(run: StoredRun) -> list[str]:
    """Return the rule's methods for a run's data, with the first choice first."""
    if run.task.table and not run.task.text and not _against_mixed(run):
        return _FOR_TABLES
    is_public = catalog.DATASETS[run.settings["dataset"]].is_public
    return ["lipfed"] if is_public else ["adapt", "lipfed"]


def _against_mixed(run: StoredRun) -> str | None:
    """Return what would make `mixed` refuse a run's table or settings."""
    if not run.task.table or run.task.text:
        return None
    if (1 + run.task.table.width) * (len(run.task.labels) - 1) > Regression.MAX_COEFFICIENTS:
        return "so many columns"
    given = (name for name in OF_AN_EXACT_FIT if spelled(name) in run.summary["given"])
    unusual = [f"this {spelled(n)}" for n in given if run.setting(n) != OF_AN_EXACT_FIT[n]]
    return "a privacy budget" if run.summary.get("privacy") else next(iter(unusual), None)


def compare(run: StoredRun, folder: Path, advice: str = "") -> NextStep:
    methods, reason = methods_for(run), _against_mixed(run)
    text = f"{advice}{RULE} " + (f"Here `mixed` cannot run, with {reason}. " if reason else "")
    text += f"This compares {joined(f'`{name}`' for name in methods)} with the plain `fedavg`"
    others = ["local", "fedavg"] if _is_own_data(run) and _can_train_alone(run) else ["fedavg"]
    text += ", and with each site alone (`local`)." if "local" in others else "."
    flags = {"data": _training_data(run), "methods": ",".join([*others, *methods]), "seeds": _SEEDS}
    if methods is _FOR_TABLES and "rounds" in run.summary["given"]:  # or its fit may not converge
        rounds = catalog.DATASETS["table"].defaults_with({"method": "mixed"})["rounds"]
        flags["method-settings"] = f"{methods[0]}.rounds={rounds}"
    if run.task.turns:  # every method would train once for each site, and test no site's own model
        flags["hold-out-sites"] = "auto"
    if not run.setting("test_fraction"):
        flags["test-fraction"] = _DEFAULTS["test-fraction"]
    file = run.path / "settings.toml"
    return _step(text, _command("compare", file, **flags, out=f"{folder}-compared"))


def _can_train_alone(run: StoredRun) -> bool:
    """`local` has no shared model to score at held-out sites, and needs no privacy budget."""
    has_held_out_sites = run.setting("hold_out_sites") and not run.task.turns
    return not (has_held_out_sites or run.summary.get("privacy"))


def fit_on_all_rows(run: StoredRun, folder: Path) -> NextStep:
    """A split that the user chose is kept, and so is a private model, which has spent its budget."""
    is_given = (
        run.setting("split_column") or run.setting("test_after") or run.task.has_split_folders
    )
    is_final = is_given or run.summary.get("privacy") or not run.setting("test_fraction")
    if not _is_own_data(run) or (is_final and not run.setting("folds")):
        return use(run, folder)
    flags = {"data": _training_data(run), "test-fraction": 0}
    flags |= {name: "auto" for name in ("folds", "fold", "hold-out-sites") if run.setting(name)}
    if run.setting("evaluate_on") == "validation":
        flags["evaluate-on"] = "test"
    text = (
        f"{RULE} This fits `{run.settings['method']}` on all rows, and then tells how to export it."
    )
    return _step(text, _command("run", run.path / "settings.toml", **flags, out=f"{folder}-final"))


def use(run: StoredRun, folder: Path) -> NextStep:
    if not _is_own_data(run):
        return NextStep(f"{RULE} To start on your own data, see the help.", "lipfed run --help")
    start = f"{RULE} Audit a model before it is used at a new site or on later cases."
    if run.settings["model"].startswith(catalog.HF):  # which cannot be exported
        return NextStep(f"{start} To apply this one, see the help.", "lipfed predict --help")
    text = f"{start} This exports the model of `{run.settings['method']}`."
    return NextStep(text, _command("export", run.path, out=f"{folder}-exported"))


def _is_own_data(run: StoredRun) -> bool:
    return run.settings["dataset"] in catalog.OWN_DATA


def _training_data(run: StoredRun) -> str | None:
    """Return a blank if the run's folder cannot name its data."""
    is_at_nodes = run.summary["deployed"] and _is_own_data(run)
    return "TRAINING_DATA" if is_at_nodes or is_frame(run.settings["data"]) else None


def after_audit(subject: Subject, run: StoredRun | None) -> NextStep:
    analysis, summary, settings = subject.analysis, subject.summary, subject.summary["settings"]
    usual = _DEFAULTS | {n: v for n, v in (run.settings if run else {}).items() if v != "auto"}
    usual |= dict.fromkeys(("accept", "sheet", "threshold"))  # an audit does not inherit these
    own = {name: value for name, value in settings.items() if value != usual.get(name)}

    def again(text: str, **changes: Any) -> NextStep:
        return _step(text, _audit_command(subject, own | changes))

    if subject.reversed or analysis.reversed:
        return again(_CHECK_CODING, accept=_without("reversed-", own.get("accept")))
    if summary.get("falls"):
        return again("Find out how this data differs from the run's. Correct it, and repeat this.")
    can_move = analysis.layout.scale.gives_probabilities and not settings.get("prediction")
    if can_move and analysis.usual_prediction() and analysis.pooled["auc"].low > 0.5:
        text = "Choose the threshold at which the model will be used, and audit it there."
        return again(text, **_even_threshold(subject, is_free=bool(run)))
    if analysis.causes and analysis.layout.is_binary and analysis.evidence.bins is None:
        return again("Add the model's probabilities, to learn the cause.", score="COLUMN")
    if _has_faults(subject) or analysis.findings.in_categories:
        return _improve(subject, run, own | {"accept": _without("trained-on", own.get("accept"))})
    if analysis.wrong_slopes:
        return again("Have the probabilities recalibrated before use as risks, and repeat this.")
    if not analysis.layout.attributes and (not run or run.settings["dataset"] == "table"):
        text = "The model can suit every site and still fail a group, so audit by a column such as sex."
        return again(text, **{"group-by": "COLUMN"})
    return again("Repeat this when there are more cases, or when the model or a site changes.")


def _audit_command(subject: Subject, given: dict[str, Any]) -> str:
    summary, data = subject.summary, subject.summary["data"] or "SCORES.csv"
    if "round" in summary:  # the user's own Flower app
        columns = dict.fromkeys(["label", "client-column", "score"])
        given = {"labels": summary["labels"]} | given | columns
        words = (f"{n.replace('-', '_')}={v!r}" for n, v in given.items() if v is not None)
        return f"Audited(strategy, rounds={summary['round']}, {', '.join(words)})"
    if summary.get("deployed"):
        given = given | {"num-clients": len(subject.layout.clients)}
        pairs = (f"{name}={_toml(value)}" for name, value in given.items() if value is not None)
        return shlex.join(["flwr", "run", ".", "--run-config", " ".join(pairs)])
    if summary["run"]:
        return _command("audit", summary["run"], data=data, site=summary.get("site"), **given)
    return _command("audit", data, **given)


def _improve(subject: Subject, run: StoredRun | None, given: dict[str, Any]) -> NextStep:
    advice, found = _advice(subject), subject.analysis.findings.at_clients
    if run is None:
        flags = {"data": "TRAINING_DATA"} | {name: given.get(name) for name in _FOR_A_RUN}
        text = f"{advice}{RULE} For a table, this compares it with `fedavg`, and each site alone."
        methods = ",".join(["local", "fedavg", *_FOR_TABLES])
        return _step(text, _command("compare", **flags, methods=methods, seeds=_SEEDS))
    can_adapt = _is_own_data(run) and run.summary.get("has_global_model", True)
    if not (can_adapt and found and _has_faults(subject)):
        return compare(run, run.path, advice)
    site, data = subject.layout.clients[found[0].client or 0], subject.summary["data"]
    if data and Path(data).is_dir() and (run.task.table or len(subject.layout.clients) > 1):
        data = Path(data, site) if Path(data, site).is_dir() else None
    flags = {"data": data or "SITE_DATA", "site": site, "out": f"{run.path}-adapted.safetensors"}
    flags |= {spelled(name): given.get(spelled(name)) for name in ("accept", *HOW_IT_IS_SAVED)}
    text = f"{advice}This adapts the model to {subject.names.site(site)}, which is served worse."
    return _step(text, _command("adapt", run.path, **flags))


def _has_faults(subject: Subject) -> bool:
    has_gaps = bool(subject.analysis.findings.at_clients) and not subject.is_all_case_mix
    return has_gaps or subject.analysis.has_spread


def _advice(subject: Subject) -> str:
    causes = {cause.name for cause in subject.analysis.causes.values()}
    sentences = {
        "First check the data of the sites that have warnings. ": doubted_sites(subject.summary),
        "Decide with each site whether to move its threshold. ": "threshold" in causes,
        "Decide whether the gap between groups is justified. ": subject.summary["group_findings"],
    }
    return "".join(sentence for sentence, applies in sentences.items() if applies)


def _even_threshold(subject: Subject, is_free: bool) -> dict[str, str]:
    """For calibrated scores, the prevalence weighs the two labels' errors alike.

    A threshold needs a positive label: the one that the scores are for or, if `is_free`, the rarer.
    """
    layout, counts = subject.layout, subject.analysis.overall.by_label.count.sum(axis=0)
    is_doubtful = subject.is_positive_doubtful
    positive = int(counts.argmin()) if is_doubtful and is_free else layout.positive
    named = {"positive": layout.labels[positive]} if is_doubtful else {}
    return named | {"threshold": f"{layout.scale.from_unit(counts[positive] / counts.sum()):.2g}"}


def _step(text: str, line: str) -> NextStep:
    words = re.findall(r"[\w./-]+", line)
    blanks = (f" For {word}, put {what}." for word, what in _BLANKS.items() if word in words)
    return NextStep(text + "".join(blanks), line)


def _without(code: str, accept: str | None) -> str | None:
    kept = [entry for entry in split_list(accept) if not entry.startswith((code, "auto"))]
    return DataSettings.model_validate({"accept": kept, "hide_below": 0}).accept or None


def _toml(value: Any) -> str:
    """Flower ends a value at the first quotation mark, even an escaped one."""
    text = json.dumps(value, ensure_ascii=False)
    return '"' + text[1:-1].replace('\\"', "\\u0022") + '"' if isinstance(value, str) else text


def _command(name: str, *paths: str | Path, **flags: Any) -> str:
    """A leading dash would make a flag of a path or a value."""
    words = [f"./{path}" if path.startswith("-") else path for path in map(str, paths)]
    for flag, value in ((flag, str(value)) for flag, value in flags.items() if value is not None):
        words += [f"--{flag}={value}"] if value.startswith("-") else [f"--{flag}", value]
    return shlex.join(["lipfed", name, *words])
