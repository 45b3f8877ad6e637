"""levelup and server momentum, against cases worked by hand and against FedAvg."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.common import bytes_to_ndarray
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import TINY, RecordingEngine, distance, final_model, plan_for, round_loop, same_bits
from test_baselines import weighted_loss

import lipfed_flwr
from baselines.fedminmax import FedMinMax
from baselines.levelup.imitation import Federation, Imitation, excess_risks, thinned
from baselines.levelup.method import LevelUp
from baselines.levelup.strategy import GROUP_WEIGHTS, NOISE_STDS
from lipfed_flwr import Batch, InputError, Step, Task, Turn
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.messages import Kind
from lipfed_flwr.core.payload import unpack
from lipfed_flwr.methods.group_report import Report
from lipfed_flwr.privacy.budget import MAX_SPREAD, Budget, spread_errors
from lipfed_flwr.privacy.laplace import LEVELS, Query, SeededNoise
from lipfed_flwr.training.prepared import DenseExamples

NOISY = TINY | {"method": "levelup", "partition": "equal", "noise_std": "0,0.5,1", "rounds": 4}
MLP = {"model": "mlp", "batch_size": 64, "evaluate_every": 99}


def federation(variances, risks, counts=None, errors=0):
    variances, risks = (np.array(v, float).reshape(len(v), -1) for v in (variances, risks))
    counts = np.full(risks.shape, 1000.0) if counts is None else np.array(counts, float)
    errors = np.broadcast_to(errors, counts.shape)
    excess = excess_risks(risks, counts)
    return Federation(counts, risks, variances, excess > excess[:, None], errors, 10)


def test_who_imitates_whom_by_hand():
    imitation = Imitation.of(federation([1, 2, 5], [0.1, 0.2, 0.3]), power=2, keep=0.1)
    # The weights are 1, 4 and 25 for the first client, and 1, 1 and 6.25 for the second.
    expected = 0.9 * np.array([[0, 4 / 30, 25 / 30], [0, 0, 6.25 / 8.25], [0, 0, 0]])
    assert imitation.chances == pytest.approx(expected)
    assert imitation.noise_stds**2 == pytest.approx(np.array([[0, 1, 4], [0, 0, 3], [0, 0, 0]]))
    assert imitation.levels(0).tolist() == [2] * 75 + [1] * 12 + [0] * 13
    assert not imitation.levels(2).any()


NOT_IMITATED = {
    "better served": ([1, 5], [0.3, 0.1]),
    "alike": ([1, 1.2], [0.1, 0.3]),
    "hopeless": ([1, 5], [0.1, 0.89]),
    "privacy noise": ([1, 2], [0.1, 0.3], None, 0.25),
    "noise in the one shared group": (
        [[0, 1], [1, 2]],
        [[0, 0.1], [0.3, 0.3]],
        [[0, 2000], [5000, 2000]],
        [0, 0.3],
    ),
    "small groups": ([[0.8] * 10, [1.1] * 10], [[0.1] * 10, [0.3] * 10], [[5] * 10, [150] * 10]),
    "too rarely to count": ([1] * 300 + [1.3], [0.1] * 300 + [0.3], [[10**4]] * 301),
    "label mix": ([[1, 9], [1, 9]], [[0.1, 0.5], [0.2, 0.6]], [[900, 100], [100, 900]]),
    "no shared group": ([[1, 0], [0, 9]], [[0.1, 0], [0, 0.5]], [[900, 0], [0, 900]]),
    "no report": ([0, 5], [0, 0.3], [[0], [1000]]),
}


@pytest.mark.parametrize("case", NOT_IMITATED)
def test_a_peer_is_not_imitated(case):
    assert not Imitation.of(federation(*NOT_IMITATED[case]), power=1, keep=0).chances.any()


def test_a_peer_whose_noise_leaves_little_to_learn_is_imitated_less():
    # The skills are 0.8 and 0.1, and the second client gets nearly all the weight.
    imitation = Imitation.of(federation([1, 100], [0.1, 0.8]), power=8, keep=0)
    assert imitation.chances[0, 1] == pytest.approx(2 * 0.1 / 0.8)


def test_excess_risks_and_group_weights_by_hand():
    risks, counts = (
        np.array([[0.05, 0.2, 0.1], [0.1, 0.4, 0]]),
        np.array([[30, 10, 9], [10, 30, 0]]),
    )
    assert excess_risks(risks, counts) == pytest.approx([-1.875 / 49, 1.875 / 40])
    imitation = Imitation.of(federation([[1] * 3, [4] * 3], risks, 10 * counts), power=2, keep=0)
    # The roots are as 1 to 2, on a quarter and three quarters of the imitated client's examples.
    assert imitation.group_weights(risks, counts, 0.5) == pytest.approx([1 / 1.75, 2 / 1.75, 1])


@given(
    variances=arrays(float, (4, 2), elements=st.floats(0, 1e9)),
    risks=arrays(float, (4, 2), elements=st.floats(0, 1)),
    counts=arrays(int, (4, 2), elements=st.sampled_from([0, 5, 10**6])),
    power=st.floats(0, 100),
)
def test_any_reports_give_usable_instructions(variances, risks, counts, power):
    imitation = Imitation.of(federation(variances, risks, counts), power, keep=0.05)
    assert (imitation.chances >= 0).all() and imitation.chances.sum(axis=1).max() <= 0.95 + 1e-12
    for client in range(4):
        levels = imitation.levels(client)
        assert (levels == 0).sum() >= 5 and levels.max() <= math.sqrt(variances.max()) + 1e-6
    if imitation.chances.any():
        assert np.isfinite(imitation.group_weights(risks, counts, 10)).all()


def test_the_error_of_a_private_variance_is_that_of_the_real_noise():
    budget = Budget.of(resolve_settings({"dp_epsilon": 1}))
    noise = SeededNoise(0, 0).add(Query(np.zeros(8000, int), LEVELS), budget.once, "spreads")
    means = np.array(noise) * MAX_SPREAD / LEVELS / 400
    assert spread_errors(budget, 400) == pytest.approx(means.std(), rel=0.05)


def test_an_impossible_variance_and_a_second_momentum_are_refused(tmp_path):
    setup = plan_for(out=tmp_path, **NOISY).setup(np.full((3, 10), 50))
    reply = Report(np.full(10, 50), np.full(10, 25.0), np.full(10, 1.1)).payload("levelup.")
    LevelUp.check_reply(reply, 0, setup)
    with pytest.raises(ValueError, match="variances"):
        LevelUp.check_reply(reply | {"levelup.variances": np.full(10, 100.0)}, 0, setup)
    with pytest.raises(InputError, match="Leave fedavgm out"):
        plan_for(out=tmp_path, **NOISY | {"method": "fedavgm+levelup"})


def test_it_finds_the_noisy_site_of_a_table_with_groups(tmp_path):
    generator = np.random.default_rng(0)
    label, is_noisy = np.arange(3000) % 2, np.arange(3000) >= 2000
    readings = label[:, None] + generator.normal(0, 1 + is_noisy[:, None], (3000, 6))
    table = pd.DataFrame(readings).add_prefix("x").assign(y=label, site=np.arange(3000) // 1000)
    table.assign(sex=generator.choice(["f", "m"], 3000)).to_csv(tmp_path / "t.csv", index=False)
    settings = {"dataset": "table", "data": tmp_path / "t.csv", "label": "y", "rounds": 4}
    settings |= {"client_column": "site", "group_by": "sex", "method": "levelup"}
    list(round_loop(tmp_path / "run", nodes := RecordingEngine(), **settings))
    sent = [unpack(request.config) for _, request, _ in nodes.traffic[-3:]]
    assert [NOISE_STDS in config for config in sent] == [True, True, False]
    assert len(sent[0][GROUP_WEIGHTS]) == 4


def client_hooks(features=2000, **received):
    """Each feature is the label's sign, and the model goes by the sign of their sum."""
    task = Task(clients=["a"], labels=["x", "y"], groups=["x", "y"], input_shape=(features,))
    labels = torch.arange(401) % 2
    batch = Batch(torch.ones(401, features) * (2 * labels[:, None] - 1), labels, labels)
    model = torch.nn.Linear(features, 2, bias=False)
    model.weight.data = torch.ones(2, features) * torch.tensor([[-100.0], [100.0]])
    settings, examples = resolve_settings({"batch_size": 400}), DenseExamples.of(batch)
    return LevelUp(Turn(settings, task, 0, 3, model, examples, received)), batch


@pytest.mark.parametrize(("std", "share"), [(1.0, 1), (8.0, 0)])
def test_a_client_tries_the_noise_and_drops_what_leaves_little_skill(std, share):
    # With one feature the skill left is erf(1 / (std sqrt 2)): 0.68 and 0.10.
    hooks, batch = client_hooks(1, **{NOISE_STDS: np.full(100, std)})
    assert (hooks.transform_batch(batch).features != batch.features).float().mean() == share


def test_half_of_the_levels_stay_halfway_between_hopeless_and_useful():
    assert thinned(np.array([2.0, 2, 2, 2, 1, 1, 0, 0]), 0.41).tolist() == [0, 2, 0, 2, 0, 1, 0, 0]


def test_each_example_gets_fresh_noise_of_one_of_the_levels():
    hooks, batch = client_hooks(**{NOISE_STDS: np.array([2.0, 2.0, 2.0, 0.0])})
    first, second = (hooks.transform_batch(batch).features - batch.features for _ in range(2))
    stds = first.std(dim=1)
    assert ((stds == 0) | ((stds - 2).abs() < 0.15)).all()
    assert (stds > 0).float().mean() == pytest.approx(0.75, abs=0.07)
    assert abs((first * second).mean()) < 0.02 and (batch.features.abs() == 1).all()


def test_the_loss_is_the_weighted_mean():
    hooks, _ = client_hooks(**{GROUP_WEIGHTS: np.array([0.5, 2.0])})
    groups, losses = torch.tensor([0, 1, 1]), torch.tensor([4.0, 1.0, 3.0])
    step = Step(Batch(None, groups, groups), None, losses)
    assert weighted_loss(step, [hooks]).item() == pytest.approx((2 + 2 + 6) / 3)


def test_the_weights_of_joined_methods_multiply():
    """Added up, these would give group 0 a weight of 0.25 + 0.5 - 1, which is negative."""
    levelup, _ = client_hooks(**{GROUP_WEIGHTS: np.array([0.25, 2.0])})
    levelup.turn.received["fedminmax.weights"] = np.array([0.5, 3.0])
    groups, losses = torch.tensor([0, 1]), torch.tensor([4.0, 1.0], requires_grad=True)
    step = Step(Batch(None, groups, groups), None, losses)
    weighted_loss(step, [FedMinMax(levelup.turn), levelup]).backward()
    assert (2 * losses.grad).tolist() == [0.125, 6.0]


@pytest.mark.parametrize("privacy", [{}, {"dp_epsilon": 1}], ids=["exact", "private"])
def test_the_clean_client_is_told_the_noise_that_its_noisiest_peer_really_has(privacy, tmp_path):
    nodes = RecordingEngine()
    rounds = list(round_loop(tmp_path, nodes, **NOISY | privacy | MLP))
    sent = [unpack(r.config) for _, r, _ in nodes.traffic if r.kind is Kind.FIT]
    assert not any(NOISE_STDS in config for config in sent[:6])
    clean, middling, noisiest = sent[-3:]
    assert np.median(clean[NOISE_STDS]) == pytest.approx(1, abs=0.06)
    assert np.median(middling[NOISE_STDS]) == pytest.approx(math.sqrt(0.75), abs=0.06)
    assert NOISE_STDS not in noisiest
    assert rounds[-1].logged["imitated_share"] == pytest.approx(0.95 * 2 / 3, abs=0.01)


def test_it_asks_for_lipfeds_report_and_joining_them_spends_no_more(tmp_path):
    nodes = RecordingEngine()
    loop = round_loop(tmp_path, nodes, **NOISY | {"method": "levelup+lipfed", "dp_epsilon": 1})
    list(loop)
    sent = unpack(nodes.traffic[-1][2].metrics)
    ours = [name.removeprefix("levelup.") for name in sent if name.startswith("levelup.")]
    assert len(ours) == 3
    assert all(np.array_equal(sent[f"levelup.{name}"], sent[f"lipfed.{name}"]) for name in ours)
    assert set(loop.score().spent.values()) == {4.5}


@pytest.mark.usefixtures("no_engine", "no_charts")
@pytest.mark.parametrize(
    "clients",
    [
        {"noise_std": 0, "partition": "dirichlet"},
        {"noise_std": 0, "blur_std": "0,1,3"},
        {"noise_std": 0.5, "dp_total_epsilon": 1},
    ],
    ids=["identical", "blurred", "private"],
)
def test_with_nothing_to_imitate_it_is_fedavg_bit_for_bit_and_says_so(clients, tmp_path):
    run = lipfed_flwr.run(out=tmp_path / "levelup", quiet=True, **NOISY | clients)
    model = {name: value.numpy() for name, value in run.model.state_dict().items()}
    assert same_bits(model, final_model(tmp_path, **NOISY | clients | {"method": "fedavg"}))
    assert any("levelup changed nothing" in warning for warning in run.summary["warnings"])


def test_it_raises_the_noisiest_client_even_once_training_risks_hide_the_gap(tmp_path):
    def trained(method):
        loop = round_loop(tmp_path, **NOISY | MLP | {"method": method, "rounds": 9})
        return loop, list(loop)[-1], loop.score().evidence.counts.metrics()["worst_client_accuracy"]

    loop, last, worst_client = trained("levelup")
    clean, _, noisiest = loop.runner.strategy.state["excess-sums"]
    assert noisiest < clean and last.logged["imitated_share"] > 0.3
    assert worst_client > trained("fedavg")[2] + 0.02


def test_momentum_moves_the_clients_start_but_neither_buffers_nor_the_kept_model(tmp_path):
    settings = NOISY | {"method": "fedavgm", "model": "test_baselines:batch_norm_model"}
    loop = round_loop(tmp_path, nodes := RecordingEngine(), **settings | {"rounds": 3})
    start, (first, second, third) = loop.model, (result.model for result in loop)
    fits = [(ask, reply) for _, ask, reply in nodes.traffic if ask.kind is Kind.FIT][-3:]
    assert distance(first, start) > 1e-3
    for place, name in enumerate(start):
        step = (first[name] - start[name]) * (name in loop.setup.trainable)
        sent = bytes_to_ndarray(fits[0][0].tensors[place])
        assert sent == pytest.approx(second[name] + 0.5 * step, abs=1e-6), name
        arrays = [bytes_to_ndarray(reply.tensors[place]) for _, reply in fits]
        assert third[name] == pytest.approx(np.mean(arrays, axis=0), abs=1e-5), name
