"""No name or small group in a reply, no cell in an error, the node's log, and what a run ships."""

import errno
import io
import json
import re
import shutil
import tomllib
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lab import Lab, pin_rosters
from made_up import image_list, patients
from support import CHECKOUT

from lipfed_flwr import InputError, RunError
from lipfed_flwr.client import handlers, turns
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client_app import app
from lipfed_flwr.config import catalog, importing
from lipfed_flwr.config.audit import audit_settings
from lipfed_flwr.config.resolve import by_setting_name, resolve_settings
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.payload import view_of
from lipfed_flwr.engines.flower.link import unpacked

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "no_waiting")
MARKER = "Marker-Jane-Doe"
RUN = {"dataset": "table", "label": "outcome", "rounds": 1, "method": "fedavg"}
AUDIT = {"label": "outcome", "score": "risk"}
SCHEMA = 'labels = ["ill", "well"]\n[columns]\nage = { type = "number", range = [0, 100] }\n'


def one_site(tmp_path, column=None, cell=MARKER, rows=(3, 4, 5, 6)):
    table = patients(60)[["age", "outcome"]].assign(risk=0.25, guess="ill")
    table = table.assign(part=["train", "train", "test"] * 20).astype(object)
    if column:
        table.loc[list(rows), column] = cell
    table.to_csv(tmp_path / "a.csv", index=False)
    return Lab(tmp_path, {"data": tmp_path / "a.csv"})


def assert_kept_at_the_site(lab, caplog, marker=MARKER):
    assert marker in caplog.text, "The site's own log has to say what is wrong"
    assert lab.replies and marker.casefold() not in str(lab.replies + lab.said).casefold()


@pytest.mark.parametrize(
    ("settings", "column", "cell", "told"),
    [
        (RUN, "age", MARKER, "column 'age' cannot be read as a number"),
        (RUN | {"split_column": "part"}, "part", MARKER, "cannot use its data"),
        (RUN | {"label": "age", "label_threshold": 50}, "age", MARKER, "cannot be read"),
        (AUDIT, "risk", MARKER, "column 'risk' cannot be read"),
        (AUDIT, "risk", "271828", "score-scale"),
        ({"label": "outcome", "prediction": "guess"}, "guess", MARKER, "predictions"),
    ],
)
def test_a_bad_cell_stays_at_the_site(settings, column, cell, told, tmp_path, caplog):
    lab = one_site(tmp_path, column, cell)
    with pytest.raises(RunError, match=told):
        lab.flwr_run(out=tmp_path / "run", **settings)
    assert_kept_at_the_site(lab, caplog, cell)


def test_a_record_that_is_taken_for_the_header_stays_at_the_site(tmp_path, caplog):
    lab = one_site(tmp_path)
    (tmp_path / "a.csv").write_text(f"{MARKER},ill\n" + "Smith,well\n" * 20)
    with pytest.raises(RunError, match="has no column 'outcome'"):
        lab.flwr_run(out=tmp_path / "run", **RUN)
    assert_kept_at_the_site(lab, caplog)


@pytest.mark.parametrize(
    "error", [KeyError(MARKER), InputError(MARKER), OSError(errno.EACCES, "Denied", MARKER)]
)
def test_an_unforeseen_error_stays_at_the_site(error, tmp_path, caplog, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(turns, "take_turns", fail)
    with pytest.raises(RunError, match="in round 1"):
        (lab := one_site(tmp_path)).flwr_run(out=tmp_path / "run", **RUN)
    assert_kept_at_the_site(lab, caplog)


def test_warnings_reach_the_server_without_names_of_files(tmp_path, caplog, monkeypatch):
    table = pd.read_csv(data := image_list(tmp_path)).drop(columns="site")
    (tmp_path / f"{MARKER}.png").write_text("broken")
    table.loc[0, "file"] = f"{MARKER}.png"
    table.to_csv(data, index=False)
    prepare = handlers.prepare

    def with_new_warning(run, request):
        run.console.warn(f"Nobody has said that this may be sent: {MARKER}")
        return prepare(run, request)

    monkeypatch.setattr(handlers, "prepare", with_new_warning)
    lab = Lab(tmp_path, {"data": data, "data_dir": tmp_path})
    images = {"dataset": "images", "path_column": "file"}
    run = lab.flwr_run(out=tmp_path / "run", model="logistic", image_size=8, **RUN | images)
    told = [text for text in run.summary["warnings"] if text.startswith("Site scans")]
    assert any("broken" in text and text.endswith(": 1.") for text in told) and "(notice)" in str(
        told
    )
    assert_kept_at_the_site(lab, caplog, f"{MARKER}.png")
    assert_kept_at_the_site(lab, caplog)


def test_a_node_logs_who_asked_for_what_and_what_it_sent(tmp_path):
    lab = one_site(tmp_path)
    run = lab.flwr_run(out=tmp_path / "run", **RUN)
    with pytest.raises(RunError):
        lab.flwr_run(out=tmp_path / "audit", label="outcome", score="absent")
    folder = tmp_path / "site-a/log"
    lines = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
    asked, sent = lines[::2], [line["sent"] for line in lines[1::2]]
    kinds = ["hello", "get_properties", "get_properties", "train", "evaluate", "hello", "audit"]
    assert [line["asked"] for line in asked] == kinds and len(sent) == len(lab.replies)
    description = json.loads((folder / asked[3]["with"]["run.description"]).read_text())
    assert (description["run"], asked[3]["with"]["run.round"]) == (run.summary["run_id"], 1)
    assert sent[3]["fitres.parameters"][0] == run.model[1].weight.tolist()
    assert sent[4]["run.scores.count.npy"] == [run.subgroups["count"].tolist()]
    assert sent[4]["run.scores.bins.npy"].keys() == {"shape", "sha256"}
    assert "no column 'absent'" in sent[6]["error"]


def test_a_node_that_cannot_log_sends_nothing(tmp_path):
    lab = one_site(tmp_path)
    (tmp_path / "site-a/log/requests.jsonl").mkdir(parents=True)
    with pytest.raises(InputError, match="cannot use a file"):
        lab.flwr_run(out=tmp_path / "run", **AUDIT)
    assert len(lab.replies) == 1


@pytest.mark.parametrize(
    "own", [{"method": "site_parts:Finish"}, {"model": "lipfed_flwr.training.networks:mlp"}]
)
def test_a_pinned_node_imports_only_the_code_that_it_allows(own, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "MODELS", {"logistic": catalog.MODELS["logistic"]})
    monkeypatch.setattr(importing, "_allowed", None)
    allowed = []

    def pinned(message, context):
        importing.allow_only(allowed)
        try:
            return app(message, context)
        finally:
            importing._allowed = None  # the server shares this process

    monkeypatch.setattr("lab.app", pinned)
    settings = RUN | {"model": "logistic"} | own
    with pytest.raises(RunError, match="which this site has not allowed"):
        one_site(tmp_path).flwr_run(out=tmp_path / "a", **settings)
    allowed.extend(own.values())
    assert one_site(tmp_path).flwr_run(out=tmp_path / "b", **settings).status == "completed"


def test_a_resumed_deployment_takes_a_moved_schema_and_refuses_another(tmp_path):
    for name, text in {
        "first": SCHEMA,
        "moved": SCHEMA,
        "other": SCHEMA.replace("100", "9"),
    }.items():
        (tmp_path / name).write_text(text)
    lab, out = one_site(tmp_path), tmp_path / "run"
    lab.flwr_run(out=out, schema_file=tmp_path / "first", **RUN)
    (tmp_path / "first").unlink()
    for name, cause in (("other", "is not the schema with which"), ("absent", "Cannot read")):
        with pytest.raises(InputError, match=cause):
            lab.flwr_run(resume=out, rounds=2, schema_file=tmp_path / name)
    assert lab.flwr_run(resume=out, rounds=2).summary["rounds_completed"] == 2
    moved = lab.flwr_run(resume=out, rounds=3, schema_file=tmp_path / "moved")
    assert moved.summary["rounds_completed"] == 3


def test_a_run_ships_code_and_no_stray_file(tmp_path):
    from flwr.cli.build import build_fab_from_disk

    ours = [
        p.relative_to(CHECKOUT)
        for f in ("lipfed_flwr", "baselines")
        for p in (CHECKOUT / f).rglob("*")
    ]
    needed = {p.as_posix() for p in ours if p.suffix not in ("", ".pyc", ".so", ".pyi", ".typed")}
    needed |= {"pyproject.toml", "LICENSE", "my_method.py", "mine/model.py"}
    stray = {"schema.toml", "summary.json", "out/summary.json", "lipfed_flwr/a.toml", "notes.md"}
    for name in needed | stray:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    shutil.copy(CHECKOUT / "pyproject.toml", tmp_path)
    shipped = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(tmp_path))).namelist()
    assert set(shipped) == needed | {".info/CONTENT"}


SITES = {"Aarau": 260, "Biel": 200, "Chur": 70}
STUDY = {"label": "outcome", "group-by": "sex,origin"}
# A record number stands alone. Its digits also turn up by chance inside floats and checksums.
RECORD_NUMBER = r"(?<![0-9a-f.])7700[0-2]\d{3}(?![0-9a-f])"
PRIVATE_WORDS = re.compile(rf"Patient-|{RECORD_NUMBER}|Hospice|Faroese|Marfan", re.IGNORECASE)


def clinic(people, seed):
    """Visits with names and record numbers. Two people have 12 each, and what only they share."""
    table = patients(people, seed).drop(columns=["site", "seen"])
    number = np.arange(people)
    table["name"] = [f"Patient-{seed}-{k}" for k in number]
    table["mrn"] = 77_000_000 + 1000 * seed + number
    table["origin"] = np.select([number < 2, number % 16 == 5], ["Faroese", "Abroad"], "Swiss")
    table["note"] = np.where(number < 2, "Marfan", np.where(number % 2, "seen", "sent"))
    table["ward"] = table["ward"].mask(number < 7, "Hospice")
    table["hiv"] = (number < 3).astype(int)
    table["risk"] = (1 - table["age"] / 100).round(2)
    return table.loc[table.index.repeat(np.where(number < 2, 12, 1 + number % 3))]


def clinics(tmp_path, **own):
    for seed, (site, people) in enumerate(SITES.items()):
        clinic(people, seed).to_csv(tmp_path / f"{site}.csv", index=False)
    pin_rosters(tmp_path, SITES)
    own |= STUDY | {"hide_below": 10, "secure_aggregation": True}
    lab = Lab(tmp_path, *({"data": tmp_path / f"{site}.csv"} | own for site in SITES))
    lab.agrees = False
    return lab


def test_the_server_receives_no_name_no_small_group_and_no_sites_update(tmp_path, monkeypatch):
    received, updates, groups, take_turn = [], [], {}, turns.take_turns

    def answer(message, context):
        reply = app(message, context)
        received.append((Path(context.node_config["data"]).stem, values_in(reply)))
        return reply

    def keep_update(run, request, own):
        [turn], [(weights, payload)] = own, take_turn(run, request, own)
        updates.extend(weights.values())
        groups[turn.task.clients[turn.client]] = turn.examples
        return [(weights, payload)]

    monkeypatch.setattr("lab.app", answer)
    monkeypatch.setattr(turns, "take_turns", keep_update)
    lab, asked = clinics(tmp_path), STUDY | {"hide_below": 0}  # which the nodes do not follow
    audit = lab.flwr_run(out=tmp_path / "audit", score="risk", **asked)
    audited, run = len(received), {"rounds": 2, "lipfed_warmup_rounds": 1, "drop_columns": "risk"}
    run |= {"method": "lipfed+adapt", "threshold": "sensitivity=0.8", "positive": "ill"}
    run = lab.flwr_run(out=tmp_path / "run", **run | asked)
    assert run.status == "completed" and len(audit.subgroups)

    seen = set()
    for number, (site, sent) in enumerate(received):
        assert not PRIVATE_WORDS.search(str({k: v for k, v in sent.items() if k != "model"}))
        for name, counts in counts_in(sent):
            seen.add(name)
            assert all(count == 0 or count >= 10 for count in counts), (site, name, counts)
            is_of_training = number >= audited and not name.startswith("run.scores")
            assert not (is_of_training and any(count % 10 for count in counts)), (site, name)
        if "lipfed.counts" in sent:  # groups of ten rows may be one person's
            rows = pd.DataFrame({"group": groups[site].groups, "person": groups[site].people})
            people = rows.groupby("group")["person"].nunique()
            assert set(np.flatnonzero(sent["lipfed.counts"])) == set(people.index[people >= 10])
            assert people.min() < 10
        for masked in sent.get("model", ()):
            seen.add("model")
            assert masked.dtype.kind in "iu" and np.median(abs(masked.astype(float))) > 2.0**59
            assert not any(update.tobytes() in masked.tobytes() for update in updates)
    assert seen >= {"model", "labels", "categories", "kinds", "group_sizes", "lipfed.counts"}
    assert seen >= {"attributes", "adapt.counts", "global", "run.scores.count", "run.scores.bins"}

    for file in (*run.path.glob("*.*"), *audit.path.glob("*.*")):
        assert not PRIVATE_WORDS.search(file.read_bytes().decode("latin-1")), file
    schema = run.task.table
    assert schema.groups["origin"] == ["Abroad", "Swiss", "(rare)"]
    assert schema.columns["ward"].values == ["a", "b", "c"] and schema.columns["hiv"].mean == 0
    chur = groups["Chur"].groups % 3  # it has four people from abroad, whom it does not name
    assert (chur == 0).any()


def values_in(message):
    """Return all that a reply holds, with its JSON and its arrays read."""
    sent = {}
    for kind, record in unpacked(message.content).items():
        if kind == "fitres.parameters":
            sent["model"] = [view_of(array.data) for array in record.values()]
            continue
        for name, value in record.items():
            if value not in (b"", ""):
                sent[name.removesuffix(".npy")] = view_of(value) if name.endswith(".npy") else value
    return sent | json.loads(sent.pop("run.reply", "{}"))


def counts_in(value, name=""):
    """Yield each list of numbers that counts rows or people, by its name."""
    names = "labels attributes categories kinds numbers rows people count rest group_sizes global"
    counting = {*names.split(), "num_examples", "lipfed.counts", "adapt.counts", "run.scores.count"}
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from counts_in(inner, name if name in counting else key)
    elif name == "problems":
        for problem in value:
            yield from counts_in(problem)
    elif name == "run.scores.bins":
        yield name, value.sum(axis=-2).ravel().tolist()
    elif name in counting and value is not None:
        yield name, np.ravel(value).tolist()


@pytest.mark.parametrize(
    ("asked", "line"),
    [
        ({"label": "hiv"}, {"label": "hiv"}),
        ({"label_threshold": 1}, {"label-threshold": 1}),
        ({"group-by": "name"}, {"group-by": "sex,origin,name"}),
        ({"group-by": "sex:1", "score": "risk"}, {"group-by": "sex,origin,sex:1"}),
        ({"accept": "label-copy,same-person"}, {"accept": "same-person"}),
        ({"id_column": "age"}, {"id-column": "age"}),
        ({"missing_values": "mrn=77000001"}, {"missing-values": "mrn=77000001"}),
        ({"client_column": "mrn"}, {"client-column": "mrn"}),
        ({"test_after": "age=20"}, {"test-after": "age=20"}),
        ({"columns": "outcome,sex,origin"}, {"columns": "outcome,sex,origin"}),
    ],
)
def test_a_node_refuses_another_study_and_names_the_line_to_add(asked, line):
    given = by_setting_name(STUDY | asked | {"hide_below": 0})
    run = audit_settings(given) if "score" in given else resolve_settings(given)
    node = {"data": "a.csv"} | STUDY
    with pytest.raises(RefusalError) as refusal:
        NodeConfig.parse(node).applied_to(run)
    assert tomllib.loads(str(refusal.value).partition("\n")[2]) == line
    assert NodeConfig.parse(node | line).applied_to(run).hide_below == 10


@pytest.mark.parametrize(
    ("by", "is_allowed"),
    [("AGE:60", True), ("age:60:40", True), (None, True), ("age", False), ("age:40:41", False)],
)
def test_a_run_may_join_a_nodes_bands_and_not_cut_them(by, is_allowed):
    node = NodeConfig.parse({"data": "a.csv", "label": "ill", "group-by": "sex,age:40:60"})
    with nullcontext() if is_allowed else pytest.raises(RefusalError, match="group-by"):
        assert node.applied_to(resolve_settings({"label": "ill", "group_by": by})).group_by == by


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ('[columns]\nname = { type = "category", values = ["Patient-0-1"] }', "'name'"),
        ('[columns]\nage = { type = "number", range = [0, 9] }\n[spellings.mrn]\n1 = ""', "'mrn'"),
    ],
)
def test_a_node_refuses_a_schema_that_looks_for_a_person(part, cause, tmp_path):
    (schema := tmp_path / "schema.toml").write_text(f'labels = ["ill", "well"]\n{part}')
    with pytest.raises(RunError, match=cause):
        clinics(tmp_path, id_column="mrn").flwr_run(out=tmp_path / "run", schema_file=schema, **RUN)
