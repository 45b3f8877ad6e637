"""The interface for site models, the references and the baselines that use it."""

import numpy as np
import pytest
import torch
from made_up import patients
from support import examples, final_model, round_loop, same_bits

import lipfed_flwr
from lipfed_flwr import InputError, RunError
from lipfed_flwr.core.messages import Kind
from lipfed_flwr.storage.site_models import SiteModelFile, file_in_run

pytestmark = pytest.mark.usefixtures("no_reports")
FINISH = "site_parts:Finish"
WHOLE_BATCHES = {"batch_size": 999, "weight_decay": 0, "max_gradient_norm": 0, "momentum": 0}


def run(table, out, **settings):
    return lipfed_flwr.run(**table | settings, out=out, quiet=True, engine="local")


def site_models(result):
    clients = range(len(result.task.clients))
    return [SiteModelFile.read(file_in_run(result.path, k)).model for k in clients]


def rows(table, client, split="train"):
    part = examples(client, split, **table)
    return part.features(np.arange(len(part)), None), part.labels


def gradient(model, x, y):
    """Of a logistic model's mean cross-entropy. Its last column is the bias."""
    x = np.c_[x, np.ones(len(x))]
    odds = np.exp(x @ model.T)
    return (odds / odds.sum(axis=1, keepdims=True) - np.eye(2)[y]).T @ x / len(x)


def matrix(weights):
    return np.c_[weights["1.weight"], weights["1.bias"]]


def test_local_pooled_and_ditto_by_hand(table):
    settings = table | WHOLE_BATCHES | {"rounds": 3, "learning_rate": 0.5}
    settings |= {"server_momentum": 0, "schedule": "constant"}
    data = [rows(table, k) for k in range(3)]
    every = [np.concatenate(column) for column in zip(*data, strict=True)]
    shared = np.zeros((2, 2))
    alone, own = [shared] * 3, [shared] * 3
    for _ in range(3):
        alone = [v - 0.5 * gradient(v, *d) for v, d in zip(alone, data, strict=True)]
        own = [
            v - 0.5 * (gradient(v, *d) + 0.3 * (v - shared)) for v, d in zip(own, data, strict=True)
        ]
        shared = shared - 0.5 * gradient(shared, *every)  # with one step, also FedAvg's
    for method, wanted in (("local", alone), ("ditto", own)):
        found = site_models(run(settings, method, method=method, ditto_strength=0.3))
        assert np.allclose([matrix(site.weights) for site in found], wanted, atol=1e-6)
    assert np.allclose(matrix(final_model("p", **settings, method="pooled")), shared, atol=1e-6)


def test_pooled_makes_as_many_passes_in_batches_that_mix_the_sites(table, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "lipfed_flwr.Method.transform_batch", lambda _, batch: seen.append(batch) or batch
    )
    final_model("p", **table, method="pooled", batch_size=16, local_epochs=2)
    data = [rows(table, k) for k in range(3)]
    pairs = [(x.item(), y.item()) for b in seen for x, y in zip(b.features, b.labels, strict=True)]
    wanted = [(x.item(), y) for part in data for x, y in zip(*part, strict=True)]
    assert sorted(pairs) == sorted(wanted * 4)
    assert not any(set(pairs[:16]) <= set(zip(x.ravel(), y, strict=True)) for x, y in data)


def test_ditto_without_pull_is_local_and_leaves_fedavg_alone(table):
    settings = table | {"model": "mlp", "batch_size": 8}
    ditto = run(settings, "d", method="ditto", ditto_strength=0)
    local, fedavg = (run(settings, name, method=name) for name in ("local", "fedavg"))
    for a, b in zip(site_models(ditto), site_models(local), strict=True):
        assert same_bits(a.weights, b.weights)
    assert ditto.subgroups.equals(local.subgroups)
    assert all(map(torch.equal, ditto.model.parameters(), fedavg.model.parameters()))


def test_local_shares_nothing(table):
    settings = table | {"method": "local", "class_weight": "balanced", "batch_size": 8}
    settings |= {"threshold": "sensitivity=0.9", "positive": "well"}
    first = run(settings, "a")
    changed = patients(90)[["site", "age", "outcome"]]
    changed.loc[(changed["site"] == "Süd") & (changed["age"] < 45), "outcome"] = "ill"
    changed.to_csv("p.csv", index=False)
    second = run(settings, "b", schema_file="a/schema.toml")
    pairs = zip(site_models(first), site_models(second), strict=True)
    same = [same_bits(a.weights, b.weights) and a.threshold == b.threshold for a, b in pairs]
    assert same == [True, False, True]
    loop = round_loop("c", **settings)
    list(loop), loop.close()
    assert not any(response.tensors for _, _, response in loop._attendance._engine.traffic)


def test_fedbn_keeps_the_normalisation_and_shares_the_rest(table):
    settings = table | WHOLE_BATCHES | {"method": "fedbn", "model": "site_parts:normalised"}
    for k, site in enumerate(site_models(run(settings, "a"))):
        assert {name.partition(".")[0] for name in site.weights} == {"0"}
        # Two steps at BatchNorm's momentum of 0.1, on this site's rows alone.
        assert site.weights["0.running_mean"] == pytest.approx(0.19 * rows(table, k)[0].mean())
        assert site.weights["0.num_batches_tracked"] == 2


def test_fedbn_without_such_layers_is_fedavg_and_says_so(table):
    fedbn, fedavg = (run(table, name, method=name) for name in ("fedbn", "fedavg"))
    assert all(map(torch.equal, fedbn.model.parameters(), fedavg.model.parameters()))
    assert any("FedBN changes nothing" in warning for warning in fedbn.summary["warnings"])


@pytest.mark.parametrize("rule", ["fedavg", "afl", "flwr.server.strategy:FedAvg"])
def test_client_weights_reach_every_server_rule(table, rule):
    settings = table | WHOLE_BATCHES | {"rounds": 1, "method": f"{rule}+site_parts:Alike"}
    steps = [-0.05 * gradient(np.zeros((2, 2)), *rows(table, k)) for k in range(3)]
    assert np.allclose(matrix(final_model("a", **settings)), np.mean(steps, axis=0), atol=1e-7)


def test_held_out_rows_are_not_trained_on(table):
    loop = round_loop("a", **table, method=FINISH)
    assert loop.setup.group_sizes.sum(axis=1).tolist() == [
        len(rows(table, k)[1]) - 5 for k in range(3)
    ]


def test_closing_exchanges_and_what_sites_report(table):
    result = run(
        table, "a", method=f"lipfed+{FINISH}", threshold="sensitivity=0.7", positive="well"
    )
    for k, (site, name) in enumerate(zip(site_models(result), result.task.clients, strict=True)):
        told = result.summary["site_models"][name]
        notes = {"closings": 1, "total": 15, "took": "<b>all</b>", "threshold seen": site.threshold}
        assert told["notes"] == notes and told["threshold"] == site.threshold
        x, y = rows(table, k, "evaluate")
        margins = np.c_[x, np.ones(len(x))] @ np.diff(matrix(site.weights), axis=0)[0]
        cut = np.log(site.threshold / (1 - site.threshold))
        before, after = ((margins + offset >= cut) == y for offset in (0, k - 1))
        assert (
            list(told["gained"].values()) == np.bincount(y[after & ~before], minlength=2).tolist()
        )
        assert (
            list(told["missed"].values()) == np.bincount(y[before & ~after], minlength=2).tolist()
        )
        assert result.counts.correct[k].sum() == after.sum()


@pytest.mark.parametrize("method", ["local", f"ditto+{FINISH}"])
def test_more_rounds_give_the_bits_of_a_longer_run(table, method):
    whole = run(table, "a", method=method, rounds=4)
    run(table, "b", method=method)
    longer = lipfed_flwr.run(resume="b", rounds=4, quiet=True)
    for a, b in zip(site_models(whole), site_models(longer), strict=True):
        assert same_bits(a.weights, b.weights) and a.notes == b.notes
    assert SiteModelFile.read(file_in_run(longer.path / "earlier/round-2", 0)).rounds == 2


@pytest.mark.parametrize("stop_at", [8, 13, 17, 20])
def test_site_models_survive_a_kill(table, monkeypatch, in_turn, stop_at):
    """The run stops in round 2, in each closing step and in the last scoring."""
    from lipfed_flwr.engines.local import LocalEngine

    settings = table | {
        "method": f"ditto+{FINISH}",
        "threshold": "sensitivity=0.7",
        "positive": "well",
    }
    whole, answer, kinds = run(settings, "a"), LocalEngine.answer, []

    def dying(self, client, request):
        response = answer(self, client, request)
        kinds.append(request.kind)
        if len(kinds) == stop_at:
            raise KeyboardInterrupt
        return response

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(LocalEngine, "answer", dying)
        run(settings, "b")
    assert (kinds[-1] is Kind.FIT) == (stop_at == 8)
    resumed = lipfed_flwr.run(resume="b", quiet=True)
    for a, b in zip(site_models(whole), site_models(resumed), strict=True):
        assert same_bits(a.weights, b.weights)
    assert resumed.summary["site_models"] == whole.summary["site_models"]


@pytest.mark.parametrize(
    ("method", "complaint"),
    [("local+lipfed", "cannot be joined"), ("afl+pooled", "joined"), ("ditto+fedbn", "Choose one")],
)
def test_what_cannot_be_joined(table, method, complaint):
    with pytest.raises(InputError, match=complaint):
        run(table, "a", method=method)


def test_site_models_must_be_declared(table):
    with pytest.raises(RunError, match="has_site_models"):
        run(table, "a", method="site_parts:Undeclared")
