"""Deployed runs through the real ServerApp and ClientApp, on a Grid in this process."""

import json
import re
import sys
from itertools import count
from types import SimpleNamespace

import pandas as pd
import pytest
from flwr.app import Context, Error, Message, RecordDict
from lab import Lab
from made_up import image_folders, image_list, patients, scores, visits
from support import TINY, contents, model_bytes

import lipfed_flwr
from lipfed_flwr import InputError, RunError, server_app
from lipfed_flwr.cli import main
from lipfed_flwr.client import node_config
from lipfed_flwr.client_app import app
from lipfed_flwr.config.resolve import run_config_defaults
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.problems import StopError
from lipfed_flwr.deployment.setup import set_up_server
from lipfed_flwr.engines.flower import client_app
from lipfed_flwr.engines.flower.link import Registration

pytestmark = pytest.mark.usefixtures("in_turn", "no_engine", "no_reports", "no_waiting")
PUBLIC = [{"partition_id": k, "num_partitions": 3} for k in (1, 2, 0)]
TABLE = {"dataset": "table", "label": "outcome", "rounds": 3, "lipfed_warmup_rounds": 1}
ONE_ROUND = TABLE | {"rounds": 1}
AUDIT = {"label": "died", "client_column": "hospital", "score": "risk"}
SCHEMA = 'labels = ["ill", "well"]\n[columns]\nage = { type = "number", range = [0, 100] }\n'
ALL_COLUMNS = pytest.mark.parametrize("sites", [patients().columns.drop("site")], indirect=True)


@pytest.fixture
def sites(tmp_path, request):
    """Few columns unless a test asks for all, since a node reads its file for every message."""
    columns = getattr(request, "param", ["age", "sex", "outcome"])
    (folder := tmp_path / "sites").mkdir()
    for name, rows in patients().groupby("site"):
        rows[columns].to_csv(folder / f"{name}.csv", index=False)
    return [{"data": file} for file in sorted(folder.iterdir())]


@pytest.fixture
def private(tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA)
    return TABLE | {"rounds": 2, "dp_total_epsilon": 2.0, "schema_file": tmp_path / "schema.toml"}


def assert_same(deployed, simulated):
    assert deployed.task == simulated.task and deployed.summary["deployed"]
    assert model_bytes(deployed.path) == model_bytes(simulated.path)
    assert deployed.subgroups.equals(simulated.subgroups)


@pytest.mark.parametrize(
    "method",
    [
        "scaffold+lipfed",
        "afl+fedntd",
        "term+fedprox",
        "gifair",
        "qfedavg+levelup",
        "fedfv+fedavgm",
        "fedminmax",
        "fairfed",
    ],
)
def test_every_method_gives_the_simulated_model_on_tables_with_groups(method, tmp_path, sites):
    settings = TABLE | {"method": method, "group_by": "sex"}
    sites.pop()["data"].unlink()
    deployed = Lab(tmp_path, *sites).flwr_run(out=tmp_path / "a", **settings)
    assert_same(deployed, lipfed_flwr.run(out=tmp_path / "b", data=tmp_path / "sites", **settings))


@ALL_COLUMNS
def test_dates_and_missing_values_give_the_simulated_model(tmp_path, sites):
    settings = TABLE | {"rounds": 1}
    deployed = Lab(tmp_path, *sites).flwr_run(out=tmp_path / "a", **settings)
    assert_same(deployed, lipfed_flwr.run(out=tmp_path / "b", data=tmp_path / "sites", **settings))


def test_the_server_app_prints_a_bad_value_and_writes_nothing(tmp_path, capsys):
    config = {"rounds": 0, "out": str(tmp_path / "no")}
    lab = Lab(tmp_path, *PUBLIC)
    lab.run = SimpleNamespace(run_id=1, override_config=config)
    with pytest.raises(InputError):
        server_app.app(lab, Context(1, 0, {}, RecordDict(), run_config_defaults() | config))
    assert "Error: Bad value for rounds: 0." in capsys.readouterr().out
    assert not (tmp_path / "no").exists()


def test_public_data_and_own_images_give_the_simulated_model(tmp_path):
    settings = {name: value for name, value in TINY.items() if name != "num_clients"}
    settings |= {"method": "levelup+lipfed", "model": "mlp", "batch_size": 128, "noise_std": "0,1"}
    settings |= {"partition": "equal", "rounds": 4}
    deployed = Lab(tmp_path, *PUBLIC).flwr_run(out=tmp_path / "a", **settings)
    assert_same(deployed, lipfed_flwr.run(out=tmp_path / "b", num_clients=3, **settings))
    assert deployed.rounds["imitated_share"].iloc[-1] > 0

    root = image_folders(tmp_path / "images")
    settings = {"dataset": "images", "image_size": 8, "rounds": 2, "model": "logistic"}
    lab = Lab(tmp_path, *({"data": site} for site in root.iterdir()))
    deployed = lab.flwr_run(out=tmp_path / "c", **settings)
    assert_same(deployed, lipfed_flwr.run(out=tmp_path / "d", data=root, **settings))


@pytest.mark.parametrize(
    "split",
    [
        {"id_column": "patient", "test_fraction": 0.3, "split_seed": 4},
        {"id_column": "patient", "test_after": "seen=2024-09-01"},
        {"folds": 3, "fold": 2},
    ],
)
def test_nodes_split_as_a_simulation_does(split, tmp_path):
    visits().to_csv(data := tmp_path / "visits.csv", index=False)
    lab = Lab(tmp_path, *({"data": data, "site": site} for site in set(visits()["site"])))
    settings = TABLE | split | {"rounds": 1, "client_column": "site"}
    deployed = lab.flwr_run(out=tmp_path / "a", **settings)
    assert_same(deployed, lipfed_flwr.run(out=tmp_path / "b", data=data, **settings))


@pytest.mark.parametrize("is_private", [False, True])
def test_nodes_read_lists_of_images(is_private, tmp_path):
    data, split = image_list(tmp_path), {"id_column": "patient", "split_column": "part"}
    settings = TABLE | {"dataset": "images", "path_column": "file", "client_column": "site"}
    settings |= {"rounds": 1, "group_by": "sex", "image_size": 8, "model": "logistic"}
    if is_private:
        (tmp_path / "names.toml").write_text('labels = ["up", "down"]\n[groups]\nsex = ["F", "M"]')
        settings |= {"dp_epsilon": 1e9, "schema_file": tmp_path / "names.toml"}
    own = split | {"data": data, "data_dir": tmp_path}
    lab = Lab(tmp_path, *(own | {"site": site} for site in ("clinic", "lab")))
    deployed = lab.flwr_run(out=tmp_path / "a", **settings)
    simulated = lipfed_flwr.run(out=tmp_path / "b", **own, **settings)
    assert deployed.task == simulated.task and len(deployed.task.groups) == 4
    assert (
        deployed.subgroups.equals(simulated.subgroups) and deployed.subgroups["count"].sum() == 16
    )


@pytest.mark.parametrize(
    ("own", "asked"),
    [
        ({}, {"id_column": "age"}),
        ({}, {"split_column": "sex"}),
        ({}, {"test_fraction": 0.9}),
        ({"test_after": "seen=2024-09-01"}, {"test_after": "seen=2024-02-01"}),
        ({"test_after": "seen=2024-09-01"}, {"date_order": "month-first"}),
        ({"id_column": "seen"}, {"columns": "seen,dose,sex,ward,age,outcome"}),
    ],
)
def test_with_privacy_on_a_run_cannot_move_a_nodes_split(own, asked, tmp_path, sites, private):
    with pytest.raises(RunError, match="the node alone fixes its split"):
        Lab(tmp_path, *(site | own for site in sites)).flwr_run(
            out=tmp_path / "a", **private, **asked
        )


def test_a_nodes_own_id_column_is_no_feature(tmp_path, sites, private):
    lab = Lab(tmp_path, *(site | {"id_column": "age"} for site in sites))
    assert "age" not in lab.flwr_run(out=tmp_path / "a", **ONE_ROUND).task.table.columns
    with pytest.raises(RunError, match="'age' is its id-column"):
        lab.flwr_run(out=tmp_path / "b", **private)


def test_acs_states_are_dealt_to_nodes_by_partition(tmp_path, real_data):
    settings = {"dataset": "acs-income", "states": "ME,DE", "rounds": 1, "local_epochs": 1}
    settings |= {"data_dir": real_data("acs").parent}
    nodes = [{"partition_id": k, "num_partitions": 2} for k in (0, 1)]
    deployed = Lab(tmp_path, *nodes).flwr_run(out=tmp_path / "a", **settings)
    assert_same(deployed, lipfed_flwr.run(out=tmp_path / "b", **settings))


def test_no_run_config_decides_which_files_a_node_reads(tmp_path, sites):
    lab = Lab(tmp_path, *sites)
    plain = lab.flwr_run(out=tmp_path / "a", **ONE_ROUND)
    steered = lab.flwr_run(
        out=tmp_path / "b", data=sites[0]["data"], data_dir=tmp_path, **ONE_ROUND
    )
    assert model_bytes(plain.path) == model_bytes(steered.path)
    assert not (plain.path / "client-state").exists()
    with pytest.raises(RunError, match="dataset is table, but its --node-config lacks data"):
        Lab(tmp_path, *PUBLIC).flwr_run(out=tmp_path / "c", data=sites[0]["data"], **TABLE)
    with pytest.raises(RunError, match="dataset is sample, but it has data of its own"):
        Lab(tmp_path, *(a | b for a, b in zip(sites, PUBLIC, strict=True))).flwr_run(
            out=tmp_path / "d"
        )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace("age", "years", 1), "Site odd has no column 'age'"),
        (lambda text: text.replace("well", "0").replace("ill", "1"), "odd"),
        (
            lambda text: text.replace("outcome", "result"),
            "Client odd refused .* no column 'outcome'",
        ),
    ],
)
def test_a_site_that_does_not_match_is_named_before_round_one(change, cause, tmp_path, sites):
    file = sites[1]["data"]
    file.write_text(change(file.read_text()))
    lab = Lab(tmp_path, sites[0], sites[1] | {"site": "odd"}, sites[2])
    with pytest.raises((InputError, RunError), match=cause):
        lab.flwr_run(out=tmp_path / "run", **TABLE)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([], r"No node connected within 0 s \(node-wait\)"),
        (PUBLIC[:2], r"Only 2 of 3 nodes connected within 0 s \(node-wait\): clients 1, 2"),
        ([*PUBLIC[:2], PUBLIC[0]], "Two nodes have partition-id 1"),
        ([node | {"site": "Bern"} for node in PUBLIC], "Two nodes have the site name 'Bern'"),
        ([*PUBLIC[:2], PUBLIC[2] | {"num_partitions": 2}], "site 0 needs .* num-partitions=3"),
        ([{}], "it names no data"),
        ([PUBLIC[0] | {"dp_limt": 1}], "Did you mean 'dp-limit'"),
        ([PUBLIC[0] | {"dp_limit": -1}], "dp-limit=-1"),
        ([PUBLIC[0] | {"simulated": True}], "key does not exist"),
        ([node | {"dataset": "mnist"} for node in PUBLIC], "allows only mnist"),
    ],
)
def test_missing_and_misconfigured_nodes_are_named(nodes, cause, tmp_path):
    with pytest.raises((InputError, RunError), match=cause):
        Lab(tmp_path, *nodes).flwr_run(out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("settings", [ONE_ROUND, ONE_ROUND | {"num_clients": 2}, AUDIT])
def test_a_registered_site_that_is_offline_is_named(settings, tmp_path, sites):
    lab = Lab(tmp_path, *sites)
    del lab.nodes[node := next(iter(lab.nodes))]
    with pytest.raises(StopError, match=str(node)) as stop:
        lab.flwr_run(out=tmp_path / "run", **settings)
    assert [(p.code, p.site) for p in stop.value.problems] == [("absent-site", "North")]
    assert not (tmp_path / "run").exists()


def test_a_late_site_is_awaited_and_one_that_left_is_not(tmp_path, scored_sites, monkeypatch):
    lab = Lab(tmp_path, *scored_sites)
    node, late = lab.nodes.popitem()
    name, looks, online = late[0]["site"], count(), lab.get_nodes

    def sites_of(out, **settings):
        audit = lab.flwr_run(out=tmp_path / out, **AUDIT, **settings)
        told = {(p["code"], p["site"], p["accepted"]) for p in audit.summary["problems"]}
        return audit.subgroups["client"].nunique(), told - {("one-label", None, False)}

    assert sites_of("a", accept=f"absent-site:{name}") == (3, {("absent-site", name, True)})

    def get_nodes():
        lab.nodes |= {node: late} if next(looks) == 8 else {}
        return online()

    lab.get_nodes = get_nodes
    assert sites_of("b", node_wait=60) == (4, set())

    del lab.nodes[node]
    lab.registrations[node] = Registration(node, name, has_left=True)
    monkeypatch.setenv("LIPFED_SERVER_FOLDER", str(tmp_path / "lab/server"))
    set_up_server(tmp_path / "lab", "127.0.0.1:8443", [name, "Bern", "New"], None, Console(print))
    assert sites_of("c") == (3, {("unregistered-site", "New", False)})


def test_without_a_list_of_sites_their_number_must_be_given(tmp_path, scored_sites):
    lab = Lab(tmp_path, *scored_sites)
    lab.registrations = {node: Registration(node, "") for node in lab.nodes}
    with pytest.raises(InputError, match="num-clients"):
        lab.flwr_run(out=tmp_path / "a", **AUDIT)
    assert lab.flwr_run(out=tmp_path / "a", num_clients=4, **AUDIT).summary["deployed"]


def test_the_nodes_tell_the_dataset(tmp_path, sites):
    folders = [{"data": site} for site in image_folders(tmp_path / "scans").iterdir()]
    small = {"rounds": 1, "image_size": 16, "model": "logistic", "test_fraction": 0.3}
    assert Lab(tmp_path, *folders).flwr_run(out=tmp_path / "a", **small).task.labels == [
        "down",
        "up",
    ]
    assert Lab(tmp_path, *sites).flwr_run(out=tmp_path / "b", rounds=1, label="outcome").task.table
    with pytest.raises(InputError, match="label"):
        Lab(tmp_path, *sites).flwr_run(out=tmp_path / "c")


def test_more_rounds_keep_the_finished_site_models(tmp_path, sites):
    settings, rows = ONE_ROUND | {"method": "local"}, patients(9, seed=1).drop(columns="site")
    lab, simulated = Lab(tmp_path, *sites), tmp_path / "b"
    lab.flwr_run(out=tmp_path / "a", **settings)
    first = lipfed_flwr.run(out=simulated, data=tmp_path / "sites", **settings)
    before = first.predict(rows, site="North")
    [file] = tmp_path.glob("site-North/runs/*/site-model*")
    finished = file.read_bytes()

    lab.flwr_run(resume=tmp_path / "a", rounds=2)
    after = lipfed_flwr.run(resume=simulated, rounds=2).predict(rows, site="North")
    assert file.read_bytes() == finished and not after.equals(before)
    assert lipfed_flwr.load(file.with_stem("site-model-2-rounds")).predict(rows).equals(after)
    assert (
        lipfed_flwr.load(simulated / "earlier/round-1").predict(rows, site="North").equals(before)
    )


def test_another_release_is_named(tmp_path, monkeypatch):
    ours, calls = node_config.package_version(), count()
    monkeypatch.setattr(client_app, "package_version", lambda: ours if next(calls) else "0.0.1")
    with pytest.raises(InputError, match=r"Site 0 has lipfed-flwr 0\.0\.1, but the server has"):
        Lab(tmp_path, *PUBLIC).flwr_run(out=tmp_path / "run")


def round_of(message):
    return message.content.config_records.get("fitins.config", {}).get("run.round")


@pytest.mark.parametrize("keeps_its_id", [False, True])
def test_a_restarted_node_rejoins_and_the_model_is_the_same(keeps_its_id, tmp_path, sites):
    settings = TABLE | {"method": "scaffold+lipfed"}
    lab = Lab(tmp_path, *sites)
    whole = lab.flwr_run(out=tmp_path / "a", **settings)
    victims = [next(iter(lab.nodes))]

    def crash(node, message):
        if node in victims and round_of(message) == 2:
            del lab.nodes[victims.pop()]
            lab.start(sites[0], node if keeps_its_id else None)
            return False
        return True

    lab.on_request = crash
    assert model_bytes(lab.flwr_run(out=tmp_path / "b", **settings).path) == model_bytes(whole.path)
    assert any("its node went offline. Trying again (1 of 2)" in line for line in lab.said)


def test_a_deployed_run_stops_for_a_late_site_and_resumes_with_or_without_it(tmp_path, sites):
    settings = TABLE | {"method": "scaffold+lipfed"}
    lab = Lab(tmp_path, *sites)
    whole = lab.flwr_run(out=tmp_path / "a", **settings)
    slow, name = next(iter(lab.nodes)), whole.task.clients[0]
    lab.on_request = lambda node, message: (node, round_of(message)) != (slow, 2)
    for out in ("b", "c"):
        with pytest.raises(RunError, match=f"Client {name} failed in round 2: it did not reply"):
            lab.flwr_run(out=tmp_path / out, round_deadline=0.1, retries=0, **settings)

    with pytest.raises(InputError, match="was deployed"):
        lipfed_flwr.run(resume=tmp_path / "b")
    resumed = Lab(tmp_path, *reversed(sites)).flwr_run(resume=tmp_path / "b", round_deadline=99.0)
    assert model_bytes(resumed.path) == model_bytes(whole.path)
    without = Lab(tmp_path, *sites[1:]).flwr_run(
        resume=tmp_path / "c", quorum=0.6, round_deadline=99.0
    )
    assert without.summary["missing_clients"] == {name: {"training": [2, 3], "scoring": [1, 2, 3]}}


def test_a_nodes_ledger_spans_runs_and_its_limit_cannot_be_loosened(tmp_path, sites, private):
    def lab():
        return Lab(
            tmp_path, sites[0] | {"dp_limit": 5, "dp_limit_covers": "statistics"}, *sites[1:]
        )

    one, other = (lab().flwr_run(out=tmp_path / name, **private) for name in "ab")
    assert one.summary["privacy"]["noise"] == "secure" and one.summary["dp_epsilon_spent"] == 2
    assert "not private" not in str(one)
    ledger = tmp_path / f"site-{one.task.clients[0]}/ledger.json"
    first, second = json.loads(ledger.read_text())["runs"].values()
    assert first.keys() == second.keys() and first != second  # the same seed, and other noise

    before = ledger.read_bytes(), contents(ledger.parent / "runs")
    for settings, cause in (
        (private, "has spent 4 of its dp-limit of 5"),
        (TABLE, "private runs alone"),
        (private | {"dp_total_epsilon": 0.1, "evaluate_on": "validation"}, "evaluate-on to test"),
    ):
        with pytest.raises(RunError, match=f"Client {other.task.clients[0]} refused.*{cause}"):
            lab().flwr_run(out=tmp_path / "c", **settings)
    assert (ledger.read_bytes(), contents(ledger.parent / "runs")) == before


def test_without_opendp_a_private_deployment_fails(tmp_path, sites, private, monkeypatch):
    monkeypatch.setitem(sys.modules, "opendp", None)
    with pytest.raises(RunError, match=r"needs opendp.*pip install .*'opendp>="):
        Lab(tmp_path, *sites).flwr_run(out=tmp_path / "run", **private)


@ALL_COLUMNS
def test_a_private_node_sends_no_survey_statistic_warning_or_cell(tmp_path, sites, private):
    file = sites[0]["data"]
    file.write_text(file.read_text().replace("well", "rare-disease", 1))
    open_lab, lab = Lab(tmp_path, *sites), Lab(tmp_path, *sites)
    open_lab.flwr_run(out=tmp_path / "a", **private | {"dp_total_epsilon": "auto"})
    lab.flwr_run(out=tmp_path / "b", **private)
    for sign in ('"well":', '"code":"not-in-schema"'):
        assert sign in str(open_lab.replies) and sign not in str(lab.replies)

    with pytest.raises(RunError, match="has no column 'ill'"):  # no record becomes the header
        lab.flwr_run(out=tmp_path / "c", **private | {"label": "ill"})
    file.write_text(file.read_text() + "secret," * 20 + "\n")
    with pytest.raises(RunError, match="only in that node's log"):
        lab.flwr_run(out=tmp_path / "c", **private)
    assert not re.search("secret|ward|2024-", str(lab.replies))


def test_a_connected_node_that_is_broken_is_not_taken_for_absent(tmp_path, sites, monkeypatch):
    def unloadable(message, context):
        if "North" in context.node_config["data"]:
            return Message(Error(1, "No module named 'pydantic'"), reply_to=message)
        return app(message, context)

    monkeypatch.setattr("lab.app", unloadable)
    with pytest.raises(InputError, match=r"cannot take part: .*No module named 'pydantic'"):
        Lab(tmp_path, *sites).flwr_run(out=tmp_path / "run", **TABLE)


@pytest.fixture
def scored_sites(tmp_path):
    table = (
        scores(shift=-0.8).query("hospital != 'Riga' or died == 'no'").reset_index(names="person")
    )
    table.to_csv(tmp_path / "all.csv", index=False)
    return [{"data": tmp_path / "all.csv", "site": site} for site in table["hospital"].unique()]


def test_a_deployed_audit_gives_the_local_one_in_the_coarsest_bins(tmp_path, scored_sites):
    settings = AUDIT | {"group_by": "sex", "id_column": "person"}
    local = lipfed_flwr.audit(tmp_path / "all.csv", **settings)
    deployed = Lab(tmp_path, *scored_sites).flwr_run(out=tmp_path / "a", **settings)
    assert deployed.subgroups.equals(local.subgroups) and deployed.summary["deployed"]
    pd.testing.assert_frame_equal(deployed.sites, local.sites, atol=1e-3)
    assert deployed.summary["findings"][0]["cause"] == "threshold"

    for bins, text in ((10, "only 8 bins"), (0, "sent no score bins")):
        lab = Lab(tmp_path, scored_sites[0] | {"score_bins": bins}, *scored_sites[1:])
        coarse = lab.flwr_run(out=tmp_path / str(bins), **settings)
        assert coarse.subgroups.equals(local.subgroups) and text in " ".join(str(coarse).split())


def test_a_node_with_a_dp_limit_refuses_an_audit(tmp_path, scored_sites):
    lab = Lab(tmp_path, scored_sites[0] | {"dp_limit": 5.0}, *scored_sites[1:])
    with pytest.raises(RunError, match="refused in the audit: it has a dp-limit"):
        lab.flwr_run(out=tmp_path / "a", **AUDIT)
    assert not (tmp_path / "a").exists()


def test_a_deployed_run_sends_score_bins_once_and_only_where_it_may(tmp_path, sites, private):
    for index, (settings, limit, times) in enumerate(
        [(TABLE | {"rounds": 2}, {}, 3), (ONE_ROUND, {"score_bins": 0}, 0), (private, {}, 0)]
    ):
        lab = Lab(tmp_path, *(site | limit for site in sites))
        lab.flwr_run(out=tmp_path / str(index), **settings)
        assert sum("scores.bins" in reply for reply in lab.replies) == times
        assert not any("resamples" in reply for reply in lab.replies)


@pytest.mark.parametrize("method", ["local", "ditto+site_parts:Finish"])
def test_site_models_stay_at_the_nodes_and_predict_there(method, tmp_path, sites, capsys):
    settings = TABLE | {"method": method, "threshold": "sensitivity=0.8", "rounds": 2}
    settings |= {"class_weight": "balanced", "positive": "ill"}
    deployed = Lab(tmp_path, *sites).flwr_run(out=tmp_path / "a", **settings)
    simulated = lipfed_flwr.run(out=tmp_path / "b", data=tmp_path / "sites", **settings)
    assert deployed.subgroups.equals(simulated.subgroups)
    assert deployed.summary["site_models"] == simulated.summary["site_models"]
    assert not (deployed.path / "site-models").exists()

    file = tmp_path / f"site-North/runs/{deployed.summary['run_id']}/site-model.safetensors"
    rows = patients(9, seed=1).drop(columns="site")
    assert lipfed_flwr.load(file).predict(rows).equals(simulated.predict(rows, site="North"))
    assert main(["predict", str(file), str(sites[0]["data"])]) == 0
    assert main(["predict", str(file), str(sites[1]["data"])]) == 2
    code = main(["predict", str(deployed.path), str(sites[0]["data"])])
    assert code == (2 if method == "local" else 0)
    assert "The model of North is at its node" in capsys.readouterr().err


def test_a_site_that_misses_a_closing_step_keeps_the_model_it_had(tmp_path, sites):
    lab = Lab(tmp_path, *sites)
    north = next(iter(lab.nodes))
    lab.on_request = lambda node, message: node != north or "'finish'" not in repr(message)
    settings = TABLE | {"method": "site_parts:Finish", "rounds": 1, "retries": 0}
    run = lab.flwr_run(out=tmp_path / "a", quorum=0.6, round_deadline=0.1, **settings)
    totals = [site["notes"].get("total") for site in run.summary["site_models"].values()]
    assert totals == [None, 10, 10]
    assert any("went on without it" in warning for warning in run.summary["warnings"])


def test_pooled_and_a_sensitivity_without_score_bins_are_refused(tmp_path, sites):
    with pytest.raises(InputError, match="only in a simulation"):
        Lab(tmp_path, *sites).flwr_run(out=tmp_path / "a", method="pooled", **TABLE)
    lab = Lab(tmp_path, sites[0] | {"score_bins": 0}, sites[1])
    with pytest.raises(RunError, match="sends no bins"):
        lab.flwr_run(out=tmp_path / "b", threshold="sensitivity=0.8", **TABLE)
