"""adapt: its mathematics by hand, its limit cases, and whole runs."""

import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from lab import Lab
from made_up import hospitals
from scipy.special import softmax
from sklearn.metrics import brier_score_loss, roc_auc_score
from support import examples, round_loop, same_bits

import lipfed_flwr
from lipfed_flwr.cli import main
from lipfed_flwr.core.payload import unpack
from lipfed_flwr.core.requests import ClosingStep
from lipfed_flwr.core.several import separated
from lipfed_flwr.engines.local import LocalEngine
from lipfed_flwr.methods.adapt.finishing import blend, brier_loss, choose_share, ranking_loss
from lipfed_flwr.methods.adapt.offsets import Target, correct_at, fit_offset
from lipfed_flwr.privacy.replies import Reply
from lipfed_flwr.reporting.models import cut_offs
from lipfed_flwr.storage.site_models import SiteModelFile, file_in_run

pytestmark = pytest.mark.usefixtures("no_reports")
PLAIN = SimpleNamespace(sensitivity=None, threshold=None, class_weight="none")
# Each label has 100 rows, 0.01 apart. At b = 0 the TPRs are 0.9 and 0.5.
MARGINS = np.arange(100) / 100 - 0.895, np.arange(100) / 100 - 0.495


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    hospitals().to_csv(file := tmp_path_factory.mktemp("sites") / "h.csv", index=False)
    table = {"dataset": "table", "data": file, "label": "ill", "client_column": "site"}
    table["accept"] = "reversed-labels"
    return table | {"method": "adapt", "rounds": 4, "learning_rate": 0.1, "adapt_steps": 30}


@pytest.fixture(scope="module")
def usual(sites, tmp_path_factory):
    """The run with those settings, which several tests compare with."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lipfed_flwr.api.simulate.report_on", lambda path, console: None)
        return run(sites, tmp_path_factory.mktemp("usual"), parallel_clients=1)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(sites, out, **settings):
    return lipfed_flwr.run(**sites | settings, out=out, quiet=True, engine="local")


def notes(result):
    return {name: site["notes"] for name, site in result.summary["site_models"].items()}


def stored(result):
    return [SiteModelFile.read(file_in_run(result.path, k)).model for k in range(5)]


def test_an_offset_by_hand():
    """With b = k / 100, J = 2 (20 - k)^2 / 21 + k^2 / 2500, which is lowest at k = 19.9."""
    assert correct_at(MARGINS, np.array([0, 0.2])).tolist() == [[90, 50], [70, 70]]
    assert fit_offset(MARGINS, Target(np.array([0.7, 0.7]))) == pytest.approx(0.2)


def test_a_noisy_target_moves_a_site_less():
    """J = 2 (0.2 - b)^2 / 0.0121 + 4 b^2, which is lowest at b = 0.195."""
    rates = np.array([0.7, 0.7])
    assert 0.185 < fit_offset(MARGINS, Target(rates, variances=0.01)) < 0.205
    assert fit_offset(MARGINS, Target(rates, variances=0.1)) == 0


def test_no_offset_for_a_gap_that_could_be_luck_or_for_few_rows():
    assert fit_offset(MARGINS, Target(np.array([0.87, 0.53]))) == 0
    assert fit_offset((MARGINS[0], MARGINS[1][:19]), Target(np.array([0.7, 0.7]))) == 0


def test_an_offset_costs_little_accuracy():
    margins = np.repeat(MARGINS[0], 9), MARGINS[1]  # each step of 0.01 costs 8 rows of 1,000
    assert fit_offset(margins, Target(np.array([0.7, 0.7]))) == pytest.approx(0.02)
    assert fit_offset(margins, Target(np.array([0.7, 0.7])), accuracy_before=0.7) > 0.19


def test_the_sensitivity_comes_first():
    target = Target(np.array([0.99, 0.1]), least_sensitivity=0.8)
    assert fit_offset(MARGINS, target) == pytest.approx(0.3, abs=0.006)
    lower = MARGINS[0], MARGINS[1] - 0.1
    assert fit_offset(MARGINS, target, also_reaching=lower) == pytest.approx(0.4, abs=0.006)


def test_the_target_by_hand():
    counts = np.array([[1000, 100], [50, 50], [500, 19]])
    correct = np.array([[900, 50], [35, 45], [0, 0]])
    target = Target.of(counts, correct, PLAIN, noise=100)
    assert target.rates == pytest.approx([0.8, 0.7]) and target.least_sensitivity == 0
    assert target.variances == pytest.approx([(1e-4 + 0.04) / 4, (0.01 + 0.04) / 4])
    balanced = SimpleNamespace(**vars(PLAIN) | {"class_weight": "balanced"})
    assert Target.of(counts, correct, balanced).rates == pytest.approx([0.75, 0.75])
    asked = SimpleNamespace(**vars(PLAIN) | {"sensitivity": 0.6})
    assert Target.of(counts, correct, asked).least_sensitivity == pytest.approx(95 / 150)
    assert Target.of(counts[2:], correct[2:], PLAIN) is None


def test_blending_by_hand():
    start, end = ({"w": np.float32([w]), "n": np.array(n)} for w, n in ((1, 3), (5, 8)))
    assert blend(start, end, 0.5) == {"w": 3, "n": 8}


def test_the_losses_are_scikit_learns():
    generator = np.random.default_rng(0)
    logits, labels = generator.integers(4, size=(90, 3)) / 2, generator.integers(3, size=90)
    wanted = brier_score_loss(labels, softmax(logits, axis=1))
    assert brier_loss(logits, labels)[0].mean() == pytest.approx(wanted)
    wanted = 1 - roc_auc_score(labels > 1, logits[:, 1] - logits[:, 0])
    assert [each.mean() for each in ranking_loss(logits[:, :2], labels // 2)] == pytest.approx(
        [wanted] * 2
    )


@pytest.mark.parametrize(
    ("half", "whole", "share"),
    [(0.5, 0.3, 1), (0.5, -0.1, 0.5), (0.01, 0.02, 0), (0, 0, 0)],
)
def test_a_share_must_order_the_cases_clearly_better(half, whole, share):
    """Knowing the mix of labels, or being surer, is no gain."""
    labels = (np.arange(2000) % 5 == 0).astype(int)
    scores = labels + np.random.default_rng(0).normal(size=2000)
    candidates = {0: scores, 0.5: scores + half * labels, 1: 2 * (scores + whole * labels) - 3}
    assert choose_share({k: np.c_[0 * v, v] for k, v in candidates.items()}, labels) == share


def test_a_gain_that_could_be_luck_is_not_taken():
    labels, right = np.zeros(40, int), np.tile([9.0, 0, 0], (40, 1))
    before, after = right.copy(), right.copy()
    before[:5], after[-4:] = [0, 9, 0], [0, 9, 0]  # five rows are put right, and four wrong
    assert choose_share({0: before, 0.5: after, 1: after}, labels) == 0
    assert choose_share({0: before, 0.5: after, 1: right}, labels) == 1


def test_each_site_takes_what_it_needs(sites, usual):
    adapt, fedavg = usual, run(sites, "f", method="fedavg")
    took = notes(adapt)
    assert took["Reversed"]["finishing"] == 1
    assert took["High"]["offset"] < -0.2 and took["Low"]["offset"] > 0.2
    assert took["Tiny"] == {"finishing": "too few rows", "offset": "too few rows"}
    assert not stored(adapt)[4].weights and stored(adapt)[4].offsets is None
    assert adapt.metrics["subgroup_discrepancy"] < fedavg.metrics["subgroup_discrepancy"] / 2
    assert adapt.metrics["accuracy"] > fedavg.metrics["accuracy"]


def test_offsets_change_decisions_by_site_only_and_no_probability(sites, usual):
    moved, unmoved = usual, run(sites, "b", adapt_thresholds=False)
    grouped = run(sites, "c", group_by="sex")
    first, second, third = (each.predict(sites["data"]) for each in (moved, unmoved, grouped))
    assert first["p(1)"].equals(second["p(1)"]) and first.equals(third)
    assert not first["prediction"].equals(second["prediction"])


def test_the_thresholds_that_are_told_are_those_that_decide(sites, usual, capsys):
    told, rows = cut_offs(usual), usual.predict(sites["data"], keep="site")
    assert len(set(told.values())) > 1
    limits = rows["site"].map(told)
    is_clear = (rows["p(1)"] - limits).abs() > 1e-3  # the summary rounds the offsets
    assert ((rows["p(1)"] >= limits) == (rows["prediction"] == "1"))[is_clear].all()

    assert main(["predict", str(usual.path), str(sites["data"])]) == 0
    printed = re.findall(r"([\d.]+) at (\w+)", capsys.readouterr().err)
    assert {site: float(limit) for limit, site in printed} == pytest.approx(told, abs=2e-3)


def test_a_runs_own_settings_file_can_have_a_dry_run(usual, capsys):
    lipfed_flwr.dry_run(usual.path / "settings.toml")
    assert ", ".join(usual.task.clients) in capsys.readouterr().out


def test_on_small_sites_it_is_fedavg(table):
    adapt, fedavg = (run(table, name, method=name) for name in ("adapt", "fedavg"))
    assert adapt.predict("p.csv").equals(fedavg.predict("p.csv"))


def test_a_site_of_one_person_has_no_halves_to_judge_finishing_by(sites):
    rows = hospitals().query("site in ('Plain', 'Low')").drop(columns="sex")
    rows["person"] = np.where(rows["site"] == "Plain", -1, rows.index)
    final = run(sites, "final", data=rows, id_column="person", test_fraction=0, rounds=1)
    assert notes(final)["Plain"]["finishing"] == "too few rows"


def test_a_site_with_under_fifty_rows_of_a_label_moves_only_for_the_sensitivity(sites, tmp_path):
    rows = hospitals().query("site != 'Reversed'")
    pd.concat([rows.query("site != 'Low'"), rows.query("site == 'Low'")[:100]]).to_csv(
        "few.csv", index=False
    )
    settings = sites | {"data": "few.csv", "adapt_steps": 0}
    assert notes(run(settings, "a"))["Low"]["offset"] == "too few rows"
    assert notes(run(settings, "b", threshold="sensitivity=0.9"))["Low"]["offset"] > 0


def test_where_sites_count_alike_so_do_their_labels(sites):
    loop = round_loop("a", **sites, class_weight="balanced", site_weights="equal")
    next(iter(loop))
    weights = loop._attendance._engine.traffic[-1][1].class_weights
    labels = [examples(k, "train", **sites).labels for k in range(5)]
    share = np.average([each.mean() for each in labels])
    assert weights == pytest.approx([0.5 / (1 - share), 0.5 / share], abs=0.005)


@pytest.mark.parametrize("positive", [0, 1])
def test_no_site_goes_below_the_sensitivity(sites, positive):
    settings = sites | {"threshold": "sensitivity=0.9", "positive": str(positive)}
    result, found = run(settings, "a"), []
    for k, site in enumerate(stored(result)):
        rows = examples(k, "train", **sites)
        weights = {n: a.numpy() for n, a in result.model.state_dict().items()} | site.weights
        x = rows.features(np.flatnonzero(rows.labels == positive), None)
        logits = x @ weights["1.weight"].T + weights["1.bias"]
        found.append(site.decide(logits, positive) == positive)
    assert min(each.mean() for each in found[:4]) >= 0.9 <= np.concatenate(found).mean()


@pytest.mark.parametrize("threshold", [0, 1])
def test_a_threshold_that_decides_everything_stays(sites, threshold):
    result = run(sites, "a", threshold=threshold, adapt_steps=0)
    assert all(site.offsets is None for site in stored(result))


@pytest.mark.parametrize("other", ["lipfed", "afl", "ditto"])
def test_it_joins_other_methods(sites, usual, other):
    settings = sites | {"lipfed_warmup_rounds": 1, "afl_step": 0.5}
    joined = run(settings, "a", method=f"{other}+adapt")
    assert notes(joined)["High"]["offset"] < 0
    assert not joined.predict(sites["data"]).equals(usual.predict(sites["data"]))


@pytest.mark.parametrize("method", ["adapt", "lipfed+adapt"])
def test_with_privacy_on_only_noisy_counts_of_the_global_model_leave(sites, usual, method):
    settings = sites | {
        "rounds": 2,
        "schema_file": usual.path / "schema.toml",
        "dp_epsilon": 2,
        "method": method,
    }

    def counted(out, **changes):
        loop = round_loop(out, **settings | changes)
        list(loop), loop.close()
        closing = [t for t in loop._attendance._engine.traffic if isinstance(t[1], ClosingStep)]
        payloads = (Reply.read(response).payload for _, _, response in closing)
        return [each for each in payloads if each]

    sent = counted("a")
    assert len(sent) == 5 and sent == counted("b", adapt_steps=0)
    assert (unpack(sent[0])["adapt.correct"] % 1).any()
    result = run(settings, "c")
    assert not any(notes(result).values()) and stored(result)[1].offsets[1] > 0
    assert result.summary["dp_epsilon_spent"] <= 0.5 + 2 * 2


@pytest.mark.parametrize("step", ["finish", "count", "shift"])
def test_a_kill_in_a_closing_step_changes_nothing(sites, usual, monkeypatch, step):
    whole, answer = usual, LocalEngine.answer

    def dying(self, client, request):
        response = answer(self, client, request)
        asked = separated(request.several)[0].metrics if hasattr(request, "several") else {}
        if asked.get("run.step") == step:
            raise KeyboardInterrupt
        return response

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(LocalEngine, "answer", dying)
        run(sites, "b")
    resumed = lipfed_flwr.run(resume="b", quiet=True)
    assert resumed.summary["site_models"] == whole.summary["site_models"]
    assert all(
        same_bits(a.weights, b.weights) for a, b in zip(stored(whole), stored(resumed), strict=True)
    )


@pytest.mark.usefixtures("no_waiting")
def test_deployed_it_gives_the_simulations_models(sites, usual, tmp_path):
    simulated, frame = usual, pd.read_csv(sites["data"])
    nodes = [{"site": name, "data": sites["data"]} for name in simulated.task.clients]
    settings = {name: value for name, value in sites.items() if name != "data"}
    Lab(tmp_path / "state", *nodes).flwr_run(**settings, num_clients=5, out=tmp_path / "b")
    assert lipfed_flwr.load("b").summary["site_models"] == simulated.summary["site_models"]
    files = list(tmp_path.glob("state/*/runs/*/site-model.safetensors"))
    assert len(files) == 5
    for model in map(lipfed_flwr.load, files):
        rows = frame[frame["site"] == model.site]
        assert model.predict(rows).equals(simulated.predict(rows))
