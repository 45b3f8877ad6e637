"""LipFed and the audit in an ordinary app of either API, on Flower's own servers, in this process."""

import re
import runpy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.cli.config_utils import load_and_validate
from flwr.common import ndarrays_to_parameters
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server import strategy as legacy
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
from support import CHECKOUT

import lipfed_flwr
from lipfed_flwr import Audited, InputError, LipFed, RunError, audit_counts
from lipfed_flwr.core.payload import unpack, view_of

pytestmark = [pytest.mark.timeout(90), pytest.mark.usefixtures("no_waiting")]
FILES = {api: CHECKOUT / f"docs/examples/{api}-app/{api}_app.py" for api in ("message", "legacy")}
APPS = {api: SimpleNamespace(**runpy.run_path(str(file))) for api, file in FILES.items()}
either_api = pytest.mark.parametrize("api", APPS)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Grid:
    """Carries messages to a ClientApp in Flower's wire format. Node n is site n - 10."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, app, sites=3, fails=lambda site, kind, number: False):
        self.app, self.sites, self.fails, self.traffic = app, sites, fails, []

    def get_node_ids(self):
        return range(10, 10 + self.sites)

    def send_and_receive(self, messages, timeout=None):
        return [self.answer(m) for m in sorted(messages, key=lambda m: m.metadata.dst_node_id)]

    def answer(self, message):
        site, kind = message.metadata.dst_node_id - 10, message.metadata.message_type
        request = message_from_proto(message_to_proto(message))
        self.traffic.append((site, kind, request))
        try:
            if self.fails(site, kind, len(self.requests(site, kind))):
                raise OSError("the disk is gone")
            reply = self.app(request, Context(1, site, {"partition-id": site}, RecordDict(), {}))
        except Exception as error:
            reply = Message(Error(2, str(error)), reply_to=message)
        return message_from_proto(message_to_proto(reply))

    def requests(self, site, kind):
        return [message for *key, message in self.traffic if key == [site, kind]]

    def last_model(self):
        [arrays] = self.traffic[-1][2].content.array_records.values()
        return np.concatenate([view_of(array.data) for array in arrays.values()], axis=None)


def serve(app, grid, **run_config):
    app(grid, Context(1, 0, {}, RecordDict(), run_config))
    return grid


def stock(api, fraction_evaluate=1.0):
    if api == "message":
        return FedAvg(fraction_evaluate=fraction_evaluate)
    weights = APPS[api].get_weights(APPS[api].new_model())
    return legacy.FedAvg(
        fraction_evaluate=fraction_evaluate, initial_parameters=ndarrays_to_parameters(weights)
    )


def run(api, strategy, grid, rounds):
    if api == "message":
        return strategy.start(grid, ArrayRecord(APPS[api].new_model().state_dict()), rounds)
    parts = ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=rounds))
    return serve(ServerApp(server_fn=lambda context: parts), grid)


def without(api, mark, tmp_path):
    """Return the example without the lines that have a mark."""
    file = tmp_path / "less.py"
    file.write_text(re.sub(rf".*  # (?:{mark})\n", "", FILES[api].read_text()))
    return SimpleNamespace(**runpy.run_path(str(file)))


@either_api
def test_flower_accepts_an_example_and_the_manual_shows_all_its_added_lines(api):
    assert load_and_validate(FILES[api].with_name("pyproject.toml"))[0]
    added = re.findall(r"^ *(.*)  # (?:LipFed|audit)$", FILES[api].read_text(), re.MULTILINE)
    shown = (CHECKOUT / "docs/extending.md").read_text().splitlines()
    assert len(added) == 6 and set(added) <= set(shown)


def test_both_examples_give_the_same_model_and_findings_and_the_audit_changes_nothing(tmp_path):
    def trained(app, out):
        return serve(app.server_app, Grid(app.client_app), rounds=4, out=out).last_model()

    both = {api: trained(app, api) for api, app in APPS.items()}
    assert both["message"] == pytest.approx(both["legacy"], abs=1e-6)
    assert (trained(without("message", "audit", tmp_path), None) == both["message"]).all()
    plain = trained(without("message", "LipFed|audit", tmp_path), None)
    assert (trained(without("message", "LipFed", tmp_path), "plain") == plain).all()
    assert np.abs(plain - both["message"]).max() > 0.003

    audits = [lipfed_flwr.load(name) for name in ("message", "legacy")]
    pd.testing.assert_frame_equal(audits[0].subgroups, audits[1].subgroups)
    assert audits[0].summary["findings"] == audits[1].summary["findings"]
    assert "2" in {finding["client"] for finding in audits[0].summary["findings"]}
    assert "after round 4" in (tmp_path / "plain/report.html").read_text()


def test_each_node_gets_its_own_references_and_the_apps_records_stay_its_own():
    grid, config = Grid(APPS["message"].client_app), ConfigRecord({"lr": 0.5})
    strategy = Audited(LipFed(FedAvg(), rounds=3, lipfed_preset="tuned"), rounds=3)
    arrays = ArrayRecord(APPS["message"].new_model().state_dict())
    result = strategy.start(grid=grid, initial_arrays=arrays, train_config=config)
    configs = [grid.requests(site, "train")[-1].content["config"] for site in range(3)]
    assert len({each["lipfed.references.npy"] for each in configs}) == 3
    assert configs[0]["lr"] == 0.5 and set(config) == {"lr", "server-round"}
    assert [set(m) for m in result.train_metrics_clientapp.values()] == [
        set(),
        set(),
        {"constraint_held"},
    ]
    assert [set(m) for m in result.evaluate_metrics_clientapp.values()] == [{"loss"}] * 3


def test_a_strategy_sees_the_worst_site_as_larger_under_its_own_key():
    seen = []

    def rename(content, site):
        content["metrics"]["rows"] = content["metrics"].pop("num-examples")

    def note(contents, key):
        seen.append([content["metrics"][key] for content in contents])
        return MetricRecord()

    inner = FedAvg(fraction_evaluate=0, weighted_by_key="rows", train_metrics_aggr_fn=note)
    run("message", LipFed(inner, rounds=4, tolerance=0), Grid(changing(rename)), 4)
    factors = np.divide(seen[-1], seen[0])
    assert factors.argmax() == 2 and factors[2] > 1.1
    assert sum(seen[-1]) == pytest.approx(sum(seen[0]))


def test_a_strategys_own_start_runs_with_both_wrappers():
    class Own(FedAvg):
        def start(self, grid, initial_arrays, num_rounds, note):
            self.note = note
            return super().start(grid, initial_arrays, num_rounds)

    own, arrays = Own(), ArrayRecord(APPS["message"].new_model().state_dict())
    strategy = LipFed(audited := Audited(own, rounds=2), rounds=2)
    result = strategy.start(Grid(APPS["message"].client_app), arrays, note="ran")
    assert own.note == "ran" and "constraint_held" in result.train_metrics_clientapp[2]
    assert audited.audit and own.configure_train.__self__ is own


def test_lipfed_goes_on_with_sampled_and_failing_nodes():
    grid = Grid(APPS["message"].client_app, 4, lambda site, kind, n: site == 0 and kind == "train")
    strategy = LipFed(FedAvg(fraction_train=0.75), rounds=4, lipfed_warmup_rounds=1)
    result = run("message", strategy, grid, 4)
    assert "10" not in strategy.state and len(strategy.state) >= 2
    assert all("constraint_held" in result.train_metrics_clientapp[round] for round in (2, 3, 4))
    grid.fails = lambda *_: True
    assert not run("message", strategy, grid, 4).arrays and not strategy.state


def changing(change):
    """Return the example's client, with a change to each reply's content."""

    def app(message, context):
        reply = APPS["message"].client_app(message, context)
        change(reply.content, context.node_config["partition-id"])
        return reply

    return app


def test_an_impossible_statistic_reaches_no_reference(capsys):
    def noise(content, site):
        if site == 0 and "arrays" in content:
            content["metrics"]["lipfed.variances"] = [-0.1, 0.2]

    strategy = LipFed(FedAvg(), rounds=2, lipfed_preset="tuned")
    run("message", strategy, Grid(changing(noise), 2), 2)
    assert np.isnan(strategy.instruct(3, ["11"])["11"]["lipfed.references"]).tolist() == [
        True,
        False,
    ]
    assert (
        capsys.readouterr().out.count("Client 10 sent subgroup statistics that are negative") == 1
    )


def test_clients_with_other_numbers_of_labels_are_refused():
    keys = ("lipfed.counts", "lipfed.risk-sums", "lipfed.variances")
    replies = {str(size): dict.fromkeys(keys, np.ones(size)) for size in (2, 3)}
    with pytest.raises(RunError, match="for 2 and for 3 labels"):
        LipFed(FedAvg(), rounds=2).collect(1, replies)


def test_the_statistics_may_have_a_record_of_their_own():
    def apart(content, site):
        size = content["metrics"].pop("num-examples")
        content["size"] = MetricRecord({"num-examples": size})

    result = run("message", LipFed(FedAvg(fraction_evaluate=0), rounds=2), Grid(changing(apart)), 2)
    assert "constraint_held" in result.train_metrics_clientapp[2]


def test_flowers_privacy_wrapper_works_inside_with_a_warning(capsys):
    strategy = LipFed(DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0.1, 1, 3), rounds=2)
    assert "outside that guarantee" in capsys.readouterr().out
    result = run("message", strategy, Grid(APPS["message"].client_app), 2)
    assert result.arrays and "constraint_held" in result.train_metrics_clientapp[2]


@either_api
@pytest.mark.parametrize(("fraction", "chosen"), [(0.0, 0), (0.5, 2)])
def test_every_site_is_audited_and_the_strategy_hears_only_those_it_chose(api, fraction, chosen):
    heard, inner = [], stock(api, fraction)
    inner.aggregate_evaluate = lambda round, replies, *failures: (
        heard.append(len(replies)) or ((None, {}) if failures else None)
    )
    strategy = Audited(inner, rounds=3)
    run(api, strategy, grid := Grid(APPS[api].client_app, 4), 3)
    assert strategy.audit.subgroups.groupby("client")["count"].sum().tolist() == [400] * 4
    assert set(heard) <= {chosen} and (len(heard) == 3 or not chosen)
    assert sum(kind == "evaluate" for _, kind, _ in grid.traffic) == 4 + chosen + 4


@either_api
def test_a_site_that_fails_at_the_end_is_named_and_no_failure_there_is_raised(api, capsys):
    grid = Grid(APPS[api].client_app, 3, lambda site, kind, n: (site, n) == (2, 2))
    run(api, strategy := Audited(stock(api), rounds=2), grid, 2)
    assert "did not answer, and are in no figure: 2." in strategy.audit.summary["warnings"][0]
    assert set(strategy.audit.subgroups["client"]) == {"0", "1"}

    grid = Grid(APPS[api].client_app, 3, lambda site, kind, n: (site, n) == (2, 1))
    run(api, strategy := Audited(stock(api), rounds=2), grid, 2)
    assert "not every client could be audited" in capsys.readouterr().out
    assert set(strategy.audit.subgroups["client"]) == {"0", "1", "2"}  # it came back
    assert "did not answer" not in str(strategy.audit)

    grid = Grid(APPS[api].client_app, 3, lambda site, kind, n: (kind, n) == ("evaluate", 2))
    run(api, strategy := Audited(stock(api), rounds=2, out="none"), grid, 2)
    assert strategy.audit is None
    assert re.search("audit was not written.*the disk is gone", capsys.readouterr().out)


@either_api
def test_a_mistake_stops_the_first_round(api, tmp_path):
    app = APPS[api].client_app

    def one_site(message, context):
        context.node_config["partition-id"] = 0
        return app(message, context)

    for client, settings, complaint in [
        (without(api, "audit", tmp_path).client_app, {}, r"must return audit_counts\("),
        (one_site, {}, "Two clients are the site '0'"),
        (app, {"labels": ["a", "b", "c"]}, "has 2 labels, but 3 were expected"),
        (app, {"group_by": "sex"}, "No client could evaluate.*no column 'sex'"),
    ]:
        with pytest.raises(RunError, match=complaint):
            run(api, Audited(stock(api), rounds=9, **settings), grid := Grid(client), 9)
        assert len(grid.requests(0, "train")) == 1


def test_a_wrong_use_of_a_wrapper_is_explained(tmp_path):
    (tmp_path / "report.html").touch()
    for wrong, complaint in [
        (lambda: LipFed(FedAvg, rounds=2), "wraps an instance"),
        (lambda: run("message", LipFed(stock("legacy"), rounds=2), None, 2), "has no start"),
        (lambda: LipFed(FedAvg(), rounds=2).initialize_parameters(None), "from server_fn"),
        (lambda: run("message", LipFed(FedAvg(), rounds=2), None, 3), "num_rounds=3, but LipFed"),
        (lambda: Audited(FedAvg(), rounds=2, out=tmp_path), "already holds"),
        (lambda: Audited(FedAvg(), rounds=0), "rounds"),
        (lambda: Audited(FedAvg(), rounds=2, dp_epsilon=1), "no setting 'dp-epsilon'"),
        (lambda: Audited(FedAvg(), rounds=2, labels=["a", "A"]), "different names"),
        (lambda: Audited(FedAvg(), rounds=2, positive="ill"), "which is no label"),
    ]:
        with pytest.raises(InputError, match=complaint):
            wrong()


def audit_of(table, labels, bins=None, change=lambda metrics: None, **settings):
    """Audit a table's scores through an app whose model hands them on. Return what was sent too."""
    sites, sent = [rows for _, rows in table.groupby("site")], []

    def app(message, context):
        rows = sites[context.node_config["partition-id"]]
        columns = {name: rows[name] for name in ("sex", "age", "person")}
        batch = rows[[f"p_{name}" for name in labels]], rows["y"].map(labels.index), columns
        config, name = message.content["config"], rows["site"].iloc[0]
        sent.append(audit_counts(np.asarray, [batch], config, name, score_bins=bins))
        change(metrics := MetricRecord({"num-examples": 1, **sent[-1]}))
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    strategy = Audited(FedAvg(fraction_train=0), rounds=3, labels=labels, **settings)
    strategy.start(Grid(app, len(sites)), ArrayRecord())
    return strategy.audit, sent


def scored(labels, rows=900):
    """The sites differ in their values of sex, and one has no case of the first label."""
    random = np.random.default_rng(0)
    site, y = (
        random.choice(["Zürich", "east", "west"], rows),
        random.integers(len(labels), size=rows),
    )
    y[(site == "west") & (y == 0)] = 1
    logits = random.normal(size=(rows, len(labels)))
    logits[np.arange(rows), y] += np.where(site == "east", 0.3, 2)
    sex = np.where(site == "west", "M", random.choice(["F", "M", None], rows))
    table = pd.DataFrame(
        torch.tensor(logits).softmax(1).numpy(), columns=[f"p_{n}" for n in labels]
    )
    table = table.assign(
        site=site, y=np.array(labels)[y], sex=sex, age=random.integers(90, size=rows)
    )
    return table.assign(person=[f"{s}{n // 6}" for n, s in enumerate(site)])


@pytest.mark.parametrize(
    ("labels", "settings"),
    [(["ill", "well"], {"positive": "ill", "threshold": 0.4}), (["a", "b", "c"], {})],
)
def test_the_audit_of_an_app_equals_that_of_its_scores_in_one_table(labels, settings):
    table, settings = scored(labels), settings | {"group_by": "sex,age:45", "id_column": "person"}
    ours, sent = audit_of(table, labels, **settings)
    columns = {"label": "y", "client_column": "site", "score": [f"p_{name}" for name in labels]}
    whole = lipfed_flwr.audit(table, quiet=True, **columns, **settings)
    pd.testing.assert_frame_equal(ours.subgroups, whole.subgroups)
    for a, b in ((ours.sites, whole.sites), (ours.categories, whole.categories)):
        # A local audit has finer score bins. A site's calibration comes from its rows.
        exact = ~a["metric"].str.contains("auc" if "client" in a else "auc|calibration|brier")
        assert a["value"][exact].tolist() == pytest.approx(b["value"][exact].tolist(), nan_ok=True)
        is_fitted = a["metric"].str.startswith("calibration")
        pd.testing.assert_frame_equal(a[~is_fitted], b[~is_fitted], atol=1e-3)
        pd.testing.assert_frame_equal(a[is_fitted], b[is_fitted], atol=5e-3)
    for key in ("findings", "label_findings", "group_findings"):
        assert ours.summary[key] == whole.summary[key]
    assert ours.summary["findings"] or ours.summary["label_findings"]
    assert [len(each) for each in sent[:6]] == [1] * 3 + [0] * 3  # counts leave a site only once


def test_other_codes_stop_the_first_round_and_a_reversed_site_is_the_answer():
    table = scored(["a", "b"]).query("site != 'west'")
    at_east = table["site"] == "east"
    with pytest.raises(RunError, match="other-codes:sex"):
        audit_of(
            table.assign(sex=table["sex"].mask(at_east, table["sex"] + "x")),
            [*"ab"],
            group_by="sex",
        )
    turned = table.assign(y=table["y"].where(at_east, table["y"].map({"a": "b", "b": "a"})))
    assert (
        "Zürich" in audit_of(turned, [*"ab"], accept="same-person")[0].summary["reversed_clients"]
    )


def test_a_site_may_keep_its_scores_and_noisy_counts_are_refused(capsys):
    audit, sent = audit_of(scored(["a", "b"]), ["a", "b"], bins=0)
    assert not any(re.search("bins|score", name) for each in sent for name in each)
    assert "no-score-bins" in [problem["code"] for problem in audit.summary["problems"]]

    def noise(metrics):
        if name := next((name for name in metrics if name.endswith(".correct")), None):
            metrics[name] = [count + 0.3 for count in metrics[name]]

    assert audit_of(scored(["a", "b"]), ["a", "b"], change=noise)[0] is None
    assert "sent impossible counts" in capsys.readouterr().out


def test_a_module_is_scored_in_eval_mode_and_wrong_outputs_or_batches_are_refused():
    config = Audited(FedAvg(), rounds=1).question(1)
    features, labels = 4 * torch.eye(2).repeat(20, 1), torch.arange(40) % 2
    model = torch.nn.Dropout(1.0)
    for each in (model, lambda x: x[:, 1] / 4):
        sent = audit_counts(each, [(features, labels)], config, "a")
        assert unpack(sent)["lipfed-audit.correct"].tolist() == [[20, 20]]
        assert unpack(sent)["lipfed-audit.score_sums"].item() == pytest.approx(20)
    assert model.training

    for wrong, batch, complaint in [
        (torch.nn.Linear(2, 1), (features, labels), "a logit for each label"),
        (torch.nn.Softmax(1), (features, labels), "a logit for each label"),
        (lambda x: x, (features, labels), "add up to 1"),
        (lambda x: x[:, 0], (features, labels), "add up to 1"),
        (model, (features * np.nan, labels), "not finite"),
        (model, (features, labels + 1), "from 0 to 1"),
        (model, (features, labels[1:]), "one label"),
        (model, {"image": features, "label": labels}, "batches that are dicts"),
        (model, (features[:0], labels[:0]), "no cases"),
    ]:
        with pytest.raises(InputError, match=complaint):
            audit_counts(wrong, [batch], config, "a")
