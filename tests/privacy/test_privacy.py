"""The Laplace mechanism, its ledger, and what leaves a private client."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from made_up import image_folders, patients
from scipy import stats
from support import (
    QUIET,
    TINY,
    RecordingEngine,
    final_model,
    flags,
    plan_for,
    round_loop,
    same_bits,
)
from torch import nn

import lipfed_flwr
from lipfed_flwr import Batch, InputError, Method, Task
from lipfed_flwr.cli import main
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.payload import BOUNDED, CORRECT, CROSS_ENTROPY, VARIANCES, unpack
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.methods.lipfed.references import reference_risks
from lipfed_flwr.privacy import laplace
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.privacy.laplace import LEVELS, Query, SecureNoise, SeededNoise
from lipfed_flwr.privacy.ledger import Ledger, Limit
from lipfed_flwr.privacy.release import PrivateStatistics
from lipfed_flwr.training.prepared import DenseExamples

EVERYTHING = {BOUNDED, CORRECT, CROSS_ENTROPY, VARIANCES}
TASK = Task(clients=["a"], labels=list("xyz"), groups=list("xyz"), input_shape=(3,))
PRIVATE = TINY | {"dp_epsilon": 1.0, "partition": "equal"}


class NoNoise:
    def __init__(self):
        self.calls = []

    def add(self, query, epsilon, purpose):
        self.calls.append((query, epsilon))
        return query.totals.tolist()


def client(folder, features, labels, noise, limit=None, run="run", **settings):
    """A private client whose model's logits are its features."""
    settings = resolve_settings({"dp_epsilon": 1.0, "rounds": 3} | settings)
    labels = torch.as_tensor(labels, dtype=torch.int64)
    examples = DenseExamples.of(Batch(torch.as_tensor(features).float(), labels, labels))
    budget = Budget.of(settings)
    ledger = Ledger(folder / "ledger.json", run, budget, limit and Limit(limit))
    return PrivateStatistics(settings, TASK, examples, budget, ledger, noise)


def identity():
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    return model


def records(number=300, labels=3, seed=0):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(number, 3)), generator.integers(labels, size=number)


@given(
    values=st.lists(st.tuples(st.floats(), st.integers(0, 2)), max_size=20),
    extra=st.tuples(st.floats(), st.integers(0, 3)),
    bound=st.floats(0.01, 1000),
)
def test_one_record_moves_a_query_by_at_most_its_sensitivity(values, extra, bound):
    def asked(rows):
        groups = np.array([group for _, group in rows], dtype=np.int64)
        sums = laplace.clipped_sums([value for value, _ in rows], bound, groups, 4)
        return laplace.counts(groups, 4), sums

    for without, with_it in zip(asked(values), asked([extra, *values]), strict=True):
        assert np.abs(with_it.totals - without.totals).sum() <= without.sensitivity


@pytest.mark.parametrize("extreme", [1e30, -1e30, np.nan])
def test_the_sensitivities_hold_through_a_model_with_batch_norm_and_add_up_to_the_charge(
    extreme, tmp_path
):
    features, labels = records(labels=2)
    more = np.vstack([[extreme, -extreme, 0], features]), [2, *labels]
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), identity()).train()
    calls = []
    for name, data in (("without", (features, labels)), ("with", more)):
        private = client(tmp_path / name, *data, noise := NoNoise())
        private.of_round(1, model, EVERYTHING)
        calls.append(noise.calls)
    assert len(calls[0]) == 5
    for (without, _), (with_it, _) in zip(*calls, strict=True):
        assert np.abs(with_it.totals - without.totals).sum() <= without.sensitivity
    assert sum(epsilon for _, epsilon in calls[0]) == pytest.approx(private.ledger.spent()) == 1.5


def test_a_release_has_the_same_form_whichever_labels_are_present(tmp_path):
    for labels in (1, 3):
        folder = tmp_path / str(labels)
        private = client(folder, *records(labels=labels), SeededNoise(0, 0))
        released = private.of_round(1, identity(), EVERYTHING)
        assert {name: means.shape for name, means in released.means.items()} == dict.fromkeys(
            EVERYTHING, (3,)
        )
        stored = json.loads((folder / "ledger.json").read_text())["runs"]["run"]
        assert stored["variances"]["values"]["variances"][2] != 0  # noised, even if empty


@pytest.mark.parametrize("noise", [SeededNoise(3, 1), SecureNoise()], ids=["seeded", "secure"])
@pytest.mark.parametrize(("sensitivity", "epsilon"), [(1, 0.25), (LEVELS, 0.8)])
def test_the_noise_has_the_discrete_laplace_spread(noise, sensitivity, epsilon):
    draws = np.array(noise.add(Query(np.full(8000, 7), sensitivity), epsilon, "test")) - 7
    expected = stats.dlaplace(epsilon / sensitivity)
    # Over six standard errors, since the secure sampler takes no seed.
    assert draws.std() == pytest.approx(expected.std(), rel=0.08)
    assert abs(draws.mean()) < 0.07 * expected.std()


@pytest.mark.parametrize("epsilon", [1e-4, 0.25, 0.8, 1 / 3, 1e6])
@pytest.mark.parametrize("sensitivity", [1, LEVELS])
def test_opendps_own_accounting_equals_our_charge(sensitivity, epsilon):
    theirs = SecureNoise.mechanism(sensitivity, epsilon).map(sensitivity)
    assert theirs <= epsilon and theirs == pytest.approx(epsilon, rel=1e-12)


def test_counts_and_variances_are_released_once_and_a_retry_gets_the_stored_release(tmp_path):
    def ask(round, model):  # a new client each time, as after a restart
        return client(tmp_path, *records(), SecureNoise()).of_round(round, model, EVERYTHING)

    first, retry, second = ask(1, identity()), ask(1, nn.Linear(3, 3)), ask(2, identity())
    assert all((first.means[name] == retry.means[name]).all() for name in EVERYTHING)
    assert (first.counts == second.counts).all()
    assert (first.means[VARIANCES] == second.means[VARIANCES]).all()
    assert (first.means[BOUNDED] != second.means[BOUNDED]).any()
    assert client(tmp_path, *records(), None).ledger.spent() == 2.5


def test_between_releases_the_last_one_is_sent_again(tmp_path):
    private = client(tmp_path, *records(), SecureNoise(), rounds=5, dp_every=2)
    sent = [private.of_round(r, identity(), {BOUNDED}).means[BOUNDED].sum() for r in range(1, 6)]
    assert sent[0] == sent[1] != sent[2] == sent[3] != sent[4]
    assert (private.ledger.spent(), private.budget.total) == (3.25, 3.5)


def test_a_client_refuses_past_the_runs_budget_and_past_its_own_limit(tmp_path):
    total = {"dp_epsilon": None, "dp_total_epsilon": 0.3}
    private = client(tmp_path, *records(), NoNoise(), limit=0.4, **total)
    for round in (1, 2, 3):
        private.of_round(round, identity(), EVERYTHING)
    assert private.ledger.spent() == 0.3
    with pytest.raises(InputError, match="has spent this run's privacy budget"):
        private.of_round(4, identity(), EVERYTHING)

    second = client(tmp_path, *records(), noise := NoNoise(), limit=0.4, run="second")
    with pytest.raises(InputError, match=r"has spent 0\.3 of its dp-limit of 0\.4"):
        second.ledger.check_whole_run_fits()
    with pytest.raises(InputError, match="dp-limit"):
        second.of_round(1, identity(), EVERYTHING)
    assert noise.calls == []

    (tmp_path / "ledger.json").write_text('{"format_version": 1, "ru')
    with pytest.raises(InputError, match="is damaged"):
        private.of_round(1, identity(), EVERYTHING)


def test_seeded_noise_repeats_and_secure_noise_does_not():
    query = Query(np.zeros(10, dtype=np.int64), LEVELS)
    assert SeededNoise(0, 0).add(query, 1, "a") == SeededNoise(0, 0).add(query, 1, "a")
    others = [(SeededNoise(1, 0), "a"), (SeededNoise(0, 1), "a"), (SeededNoise(0, 0), "b")]
    assert all(n.add(query, 1, why) != SeededNoise(0, 0).add(query, 1, "a") for n, why in others)
    draws = []
    for _ in range(2):
        np.random.seed(0), torch.manual_seed(0)
        draws.append(SecureNoise().add(query, 1, "a"))
    assert draws[0] != draws[1]


def test_with_a_huge_budget_the_references_are_those_without_noise(tmp_path):
    noisy, exact = [], []
    for k in range(3):
        features, labels = records(seed=k)
        features *= 0.3 * (k + 1)
        settings = {"dp_epsilon": None, "dp_total_epsilon": 1e11, "dp_loss_clip": 50}
        private = client(tmp_path / str(k), features, labels, SeededNoise(0, k), **settings)
        means = private.of_round(1, identity(), EVERYTHING).means
        noisy.append([means[CROSS_ENTROPY], means[VARIANCES]])
        losses = np.log(np.exp(features).sum(axis=1)) - features[np.arange(300), labels]
        spreads = np.minimum((features**2).mean(axis=1), 4)  # vectors are centred on 0
        exact.append([[v[labels == g].mean() for g in range(3)] for v in (losses, spreads)])
    ours, theirs = (
        reference_risks(*np.stack(each, axis=1), "inverse-variance") for each in (noisy, exact)
    )
    np.testing.assert_allclose(ours, theirs, atol=2e-4)


def audited_epsilon(folder, noise, draws=12_000):
    """Return a lower bound on the epsilon of a round's release, wrong once in a million audits.

    Two data sets differ by one record with the largest loss. An attacker says that it is there when
    the noisy sum passes its exact value with the record, and epsilon >= ln(TPR / FPR).
    """
    features, labels = records()
    asked = []
    for name, data in enumerate([(features, labels), ([*features, [-99, 0, 0]], [*labels, 0])]):
        private = client(folder / str(name), np.array(data[0]), data[1], exact := NoNoise())
        private.of_round(1, identity(), {CROSS_ENTROPY})
        asked.append(exact.calls[0])
    threshold = asked[1][0].totals[0]
    hits = []
    for query, epsilon in asked:
        many = replace(query, totals=np.full(draws, query.totals[0]))
        hits.append((np.array(noise.add(many, epsilon, f"audit {len(hits)}")) >= threshold).sum())
    false, true = (stats.binomtest(n, draws).proportion_ci(1 - 1e-6) for n in hits)
    return math.log(true.low / false.high)


@pytest.mark.parametrize("noise", [SeededNoise(0, 0), SecureNoise()], ids=["seeded", "secure"])
def test_an_audit_finds_epsilon_within_the_claim_and_catches_halved_noise(
    noise, tmp_path, monkeypatch
):
    assert 0.7 < audited_epsilon(tmp_path / "sound", noise) <= 1.0
    monkeypatch.setattr(
        laplace, "scale_for", lambda sensitivity, epsilon: sensitivity / epsilon / 2
    )
    assert audited_epsilon(tmp_path / "halved", noise) > 1.5


def statistics_in(reply):
    """Return all that a client sent, but for its model, its test counts and what is not about data."""
    values = unpack(reply.metrics)
    values |= json.loads(values.pop("run.reply"))
    values |= (
        {"group_sizes": [*values["group_sizes"], values.pop("rest")]} if "rest" in values else {}
    )
    values |= {"examples": reply.num_examples} if reply.tensors else {}
    assert not values.pop("problems", None) and not values.pop("site", None)
    others = {"run.scores.count", "run.scores.correct", "predicted"}
    others |= {"device", "slower_because", "keeps_state", "spent", "counters", "summed"}
    return {name: value for name, value in values.items() if name not in others}


def statistics_sent(folder, **settings):
    list(round_loop(folder, nodes := RecordingEngine(), **settings | {"rounds": 1}))
    return {
        (k, request.ask, name): value
        for k, request, reply in nodes.traffic
        for name, value in statistics_in(reply).items()
    }


@pytest.mark.parametrize("method", ["fedavg", "afl+levelup", "fedminmax+lipfed", "qfedavg+fedntd"])
def test_all_that_a_private_client_sends_follows_from_its_noisy_totals(
    method, tmp_path, monkeypatch, small_sample
):
    """With the noisy totals held fixed, other training data gives the very same messages."""
    monkeypatch.setattr(
        SeededNoise,
        "add",
        lambda self, query, epsilon, why: [query.sensitivity * 30 + len(why)] * len(query.totals),
    )
    for privacy, is_alike in (({"dp_epsilon": 1}, True), ({}, False)):
        one, other = (
            statistics_sent(
                tmp_path / f"{is_alike}{seed}", **TINY | privacy, method=method, seed=seed
            )
            for seed in (0, 1)
        )
        assert one.keys() == other.keys()
        assert all(np.array_equal(one[key], other[key]) for key in one) == is_alike


def test_no_message_of_a_private_run_holds_an_exact_training_statistic(tmp_path, small_sample):
    """Each recorded request is put again to the same client without privacy, which answers exactly."""
    nodes = RecordingEngine()
    settings = PRIVATE | {"method": "afl+lipfed", "dp_epsilon": None, "dp_total_epsilon": 1}
    list(loop := round_loop(tmp_path / "private", nodes, **settings))
    loop.score()

    brief = json.loads(nodes.traffic[0][1].description)
    brief["settings"] |= {"dp_total_epsilon": None, "out": str(tmp_path / "exact")}
    compared, open_nodes = 0, RecordingEngine()
    for k, request, reply in nodes.traffic:
        again = request.model_copy(update={"description": json.dumps(brief)})
        noisy, exact = statistics_in(reply), statistics_in(open_nodes.answer(k, again))
        assert not {"lipfed.steps", "lipfed.steps-held"} & noisy.keys()
        for name in noisy:
            compared += 1
            assert not np.allclose(noisy[name], exact[name], rtol=1e-4), name
    assert compared == 3 * (1 + 3 * 8)


@pytest.mark.parametrize(
    "method", ["qfedavg", "term+lipfed+levelup", "gifair", "fedfv", "fedminmax", "afl"]
)
def test_the_server_stays_stable_under_wild_noise(method, tmp_path, small_sample):
    wild = {"dp_epsilon": None, "dp_total_epsilon": 1e-4, "method": method, "batch_size": 32}
    wild |= {"qfedavg_q": 0.5}
    list(loop := round_loop(tmp_path, **PRIVATE | wild))
    assert loop.score().evidence.counts.metrics()["accuracy"] > 0.4


def test_noise_touches_the_statistics_and_not_the_data_or_the_batches(tmp_path, small_sample):
    settings = PRIVATE | {"method": "fedavg", "dp_epsilon": None}
    private = final_model(tmp_path / "a", **settings, dp_total_epsilon=1e11)
    assert same_bits(private, final_model(tmp_path / "b", **settings))


@pytest.mark.usefixtures("no_engine", "no_charts")
def test_both_figures_are_printed_and_stored_with_what_is_not_protected(tmp_path, capsys):
    assert main(["run", *flags(PRIVATE), "--out", str(tmp_path / "a")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "epsilon 1 a round in 3 rounds" in printed and "at most 3.5 in total" in printed
    assert "drown" not in printed
    assert lipfed_flwr.load(tmp_path / "a").summary["dp_epsilon_spent"] == 3.5
    for text in (printed, (tmp_path / "a/report.html").read_text()):
        assert "has spent 3.5 in total" in text and "this simulation is not private" in text
        assert "Model updates are not differentially private" in text

    settings = PRIVATE | {"dp_epsilon": None, "dp_total_epsilon": 0.3}
    sweep = lipfed_flwr.compare(seeds=[0], out=tmp_path / "b", **settings)
    printed = " ".join(capsys.readouterr().out.split())
    assert "epsilon 0.08 a round" in printed and "will drown the signal" in printed
    assert sweep.comparison["dp_epsilon_spent"].tolist() == [0.03, 0.3]  # FedAvg needs only counts
    assert "not private" in (tmp_path / "b/tables/summary.md").read_text()


def mixing(shape, classes):
    norm = nn.BatchNorm1d(784, track_running_stats=False)
    return nn.Sequential(nn.Flatten(), norm, nn.Linear(784, classes))


class Tells(Method):
    def reply(self):
        return {"size": len(self.turn.examples)}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"dp_epsilon": bad}, "Bad value for dp-epsilon") for bad in (0, -1, "nan", "inf", "x")),
        ({"dp_total_epsilon": 0}, "Bad value for dp-total-epsilon"),
        ({"dp_epsilon": 1, "dp_total_epsilon": 9}, "conflict"),
        ({"dp_epsilon": 1, "dataset": "table", "data": ".", "label": "y"}, "needs schema-file"),
        ({"dp_epsilon": 1, "model": "test_privacy:mixing"}, "that example alone"),
        ({"dp_epsilon": 1, "method": "test_privacy:Tells"}, "no noise covers"),
    ],
)
def test_an_unusable_budget_is_refused_before_the_run(settings, cause):
    with pytest.raises(InputError, match=cause):
        plan_for(**settings)


SCHEMA = """labels = ["ill", "well"]
[columns]
id = { type = "number", mean = 0, std = 100 }
dose = { type = "number", range = [0, 9000], missing = true }
seen = { type = "date", range = [19000, 21000], missing = true }
stage = { type = "category", values = ["1", "none", "20240101", ""] }
"""


def opened(settings):
    """Return the features of each site's training rows, and of its test rows."""
    data = open_data(resolve_settings(settings | {"dp_epsilon": 1}), QUIET)
    task = data.task()
    splits = ("train", "evaluate")
    parts = [data.examples(task, k, split) for k in range(len(task.clients)) for split in splits]
    return [part.batch(np.arange(len(part))).features.tolist() for part in parts]


def read_privately(table, folder, **settings):
    (folder / "schema.toml").write_text(SCHEMA)
    table.to_csv(folder / "table.csv", index=False, sep=";")
    settings |= {"dataset": "table", "label": "outcome", "client_column": "site"}
    return opened(settings | {"data": folder / "table.csv", "schema_file": folder / "schema.toml"})


def doubtful_table():
    rows = np.arange(240)
    stages = np.array(["1", "none", "20240101"])[rows % 3]
    return patients().assign(id=rows, dose="1,234", seen="01/02/2024", stage=stages)


@pytest.mark.parametrize(
    "cells", [{}, {"stage": "n/k"}, {"dose": "1,5", "seen": "31/01/2024"}, {"dose": "about 12"}]
)
def test_one_more_row_changes_neither_the_reading_nor_the_side_of_any_other(cells, tmp_path):
    table = doubtful_table()
    more = pd.concat([table.iloc[:1].assign(id=999, **cells), table])
    pairs = zip(read_privately(more, tmp_path), read_privately(table, tmp_path), strict=True)
    assert [longer[1:] == shorter for longer, shorter in pairs if longer != shorter] == [True]


def test_no_setting_moves_a_record_to_the_other_side_of_the_split(tmp_path):
    changes = {"missing_values": "sex=F,ward=a", "decimal": "comma", "date_order": "day-first"}
    plain, changed = (
        [
            [row[0] for row in part]
            for part in read_privately(doubtful_table(), tmp_path, **settings)
        ]
        for settings in ({}, changes | {"seed": 5, "drop_columns": "age"})
    )
    assert plain == changed

    images = {"dataset": "images", "data": image_folders(tmp_path / "images", per_label=30)}
    sizes = [
        list(map(len, opened(images | {"image_size": s, "data_dir": tmp_path}))) for s in (4, 5, 6)
    ]
    assert sizes[0] == sizes[1] == sizes[2]
