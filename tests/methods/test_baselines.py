"""Each method against a round worked by hand, and against its FedAvg limit."""

import math
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import TINY, RecordingEngine, distance, final_model, round_loop, same_bits
from torch import nn

from baselines.afl import AFL
from baselines.fairfed import FairFed, FairFedRule
from baselines.fedfv import FedFV
from baselines.fedminmax import FedMinMax, FedMinMaxRule
from baselines.fedntd import FedNTD
from baselines.fedprox import FedProx
from baselines.gifair import (
    GIFAIR,
    GIFAIRRule,
)
from baselines.qfedavg import QFedAvg
from baselines.scaffold import CONTROL, Scaffold, ScaffoldRule
from baselines.simplex import project
from baselines.term import TERM
from lipfed_flwr import Batch, FedAvg, InputError, Setup, Step, Turn, Update
from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import forget_user_modules
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.methods.composition import load_parts
from lipfed_flwr.storage.checkpoints import ClientState
from lipfed_flwr.training.hooks import TrainingHooks
from lipfed_flwr.training.loop import Loop, example_weights, weighted_mean


def rule(kind, group_sizes=((10,), (30,)), **settings):
    """A server rule for a model with two parameters at zero, and BatchNorm's two kinds of buffer."""
    model = {"w": np.zeros(2), "variance": np.ones(1), "batches": np.array(0)}
    task = SimpleNamespace(labels=["no", "yes"])
    made = kind(Setup(resolve_settings(settings), task, model, ["w"], np.array(group_sizes)))
    made.round = 1
    return made


def update(client, size, w, loss=1.0, variance=1.0, batches=0, **reply):
    weights = {
        "w": np.array(w, float),
        "variance": np.array([variance]),
        "batches": np.array(batches),
    }
    return Update(client, size, weights, {"loss": loss} | reply)


def by_group(sizes, losses=0, accuracies=0):
    sizes = np.array(sizes)
    return {
        "group-sizes": sizes,
        "group-counts": sizes,
        "group-loss-sums": sizes * losses,
        "group-correct": sizes * accuracies,
    }


PAIR = [update(0, 10, [4, 0], 2.0, 1.0, 100), update(1, 30, [0, 8], 1.0, 5.0, 200)]


def turn_with(model=None, received=None, examples=None, **settings):
    return Turn(
        resolve_settings(settings), None, 0, 1, model or nn.Linear(1, 1), examples, received or {}
    )


def step_with(losses, groups=None, logits=None, labels=None, features=None):
    return Step(Batch(features, labels, groups), logits, torch.tensor(losses))


def weighted_loss(step, hooks):
    return weighted_mean(step.losses, example_weights(step.batch, hooks))


def test_fedavg_by_hand():
    model = rule(FedAvg).aggregate(PAIR)
    assert (model["w"].tolist(), model["variance"], model["batches"]) == ([1, 6], 4, 200)
    assert model["batches"].dtype == np.int64


def test_afl_by_hand():
    afl = rule(AFL, afl_step=0.1)
    assert afl.aggregate(PAIR)["w"] == pytest.approx([1, 6])
    # (0.25 + 0.2, 0.75 + 0.1) sums to 1.3, so each entry loses 0.15.
    assert afl.state["mixture"] == pytest.approx([0.3, 0.7])
    assert afl.aggregate(PAIR)["w"] == pytest.approx([1.2, 5.6])


def test_afl_leaves_absent_clients_alone_and_ignores_a_common_offset():
    for offset in (0, 50):
        afl = rule(AFL, [[10], [30], [60]], afl_step=0.1)
        afl.aggregate([update(0, 10, [0, 0], 2 + offset), update(1, 30, [0, 0], 1 + offset)])
        assert afl.state["mixture"] == pytest.approx([0.15, 0.25, 0.6])
    afl.state["mixture"] = np.array([0.0, 0.0, 1.0])
    assert afl.aggregate(PAIR)["w"] == pytest.approx([1, 6])


def test_term_by_hand():
    # With t = ln 3 the weights are 10 * 9 and 30 * 3.
    assert rule(TERM, term_tilt=math.log(3)).aggregate(PAIR)["w"] == pytest.approx([2, 4])
    assert rule(TERM, term_tilt=1e4).aggregate(PAIR)["w"] == pytest.approx([4, 0])


def test_gifair_by_hand():
    gifair = rule(GIFAIRRule, [[10], [30], [60]], gifair_fraction=0.5, method=f"{__name__}:GIFAIR")
    assert gifair.instruct(0) == {"gifair.scale": 1}
    gifair.aggregate([*PAIR, update(2, 60, [0, 0], 3.0)])
    # lambda = 0.5 * 0.1 / 2, and the ranks are 0, -2 and 2.
    scales = [gifair.instruct(client)["gifair.scale"] for client in range(3)]
    assert scales == pytest.approx([1, 1 - 0.05 / 0.3, 1 + 0.05 / 0.6])
    assert gifair.shares @ scales == pytest.approx(1)
    settings = {"momentum": 0, "weight_decay": 0, "local_epochs": 1, "learning_rate": 0.1}
    turn = turn_with(received={"gifair.scale": 1.5}, examples=Zeros(), **settings)
    before = turn.model.bias.item()
    Loop(turn, [ConstantGradient(turn), GIFAIR(turn)]).take_steps()
    assert before - turn.model.bias.item() == pytest.approx(0.1 * 1.5 * 2)


def test_qfedavg_by_hand():
    # L = 2, so v = (-8, 0) and (0, -16), and h = 64 + 4 and 256 + 2.
    qfedavg = rule(QFedAvg, qfedavg_q=1, qfedavg_lipschitz=0, learning_rate=0.5)
    model = qfedavg.aggregate(PAIR)
    assert model["w"] == pytest.approx(np.array([0.25 * 16, 0.75 * 16]) / (0.25 * 68 + 0.75 * 258))
    assert (model["variance"], model["batches"]) == (4, 200)


def test_fedfv_by_hand():
    conflicting = [update(0, 10, [-1, 0], loss=1), update(1, 30, [1, -1], loss=2)]
    # d = (1, 0) and (-1, 1) become (0.5, 0.5) and (0, 1). The plain mean has length 0.5.
    both = rule(FedFV, fedfv_alpha=0).aggregate(conflicting)["w"]
    assert both == pytest.approx(-0.5 * np.array([1, 3]) / math.sqrt(10))
    # The client with the higher loss keeps (-1, 1).
    kept = rule(FedFV, fedfv_alpha=0.1).aggregate(conflicting)["w"]
    assert kept == pytest.approx(-0.5 * np.array([-1, 3]) / math.sqrt(10))


def test_fedfv_spares_a_client_of_the_round_before():
    fedfv = rule(FedFV, fraction_fit=0.5)
    fedfv.aggregate([update(0, 10, [-1, 0])])
    fedfv.round = 2
    assert fedfv.aggregate([update(1, 30, [3, -4])])["w"] == pytest.approx([0, -5])


def test_fedfv_without_conflict_or_with_alpha_1_is_the_unweighted_mean():
    assert rule(FedFV).aggregate(PAIR)["w"] == pytest.approx([2, 4])
    opposed = [update(0, 10, [-1, 0], loss=1), update(1, 30, [1, -1], loss=2)]
    assert rule(FedFV, fedfv_alpha=1, fedfv_tau=0).aggregate(opposed)["w"] == pytest.approx(
        [0, -0.5]
    )
    assert rule(FedFV).aggregate([update(0, 10, [0, 0])])["w"].tolist() == [0, 0]


def test_fedminmax_by_hand():
    minmax = rule(
        FedMinMaxRule, [[10, 0, 0], [10, 20, 0]], fedminmax_step=0.1, method=f"{__name__}:FedMinMax"
    )
    replies = [by_group([10, 0, 0], [3, 0, 0]), by_group([10, 20, 0], [1, 1, 0])]
    minmax.aggregate([update(k, 10, [0, 0], **reply) for k, reply in enumerate(replies)])
    # The risks are 2 and 1, so mu moves from (0.5, 0.5) to (0.55, 0.45).
    received = minmax.instruct(0)
    assert received["fedminmax.weights"][:2] == pytest.approx([1.1, 0.9])
    step = step_with([1.0, 1.0, 4.0], groups=torch.tensor([0, 0, 1]))
    total = weighted_loss(step, [FedMinMax(turn_with(received=received))])
    assert float(total) == pytest.approx((1.1 + 1.1 + 3.6) / 3)


def test_fairfed_by_hand():
    fairfed = rule(
        FairFedRule,
        [[10] * 4, [10] * 4, [10, 10, 20, 0]],
        fairfed_beta=1,
        method=f"{__name__}:FairFed",
    )
    replies = [
        by_group([10] * 4, accuracies=[1, 1, 0.9, 0.5]),
        by_group([10] * 4, accuracies=[1, 1, 0.7, 0.7]),
        by_group([10, 10, 20, 0], accuracies=[1, 1, 0.6, 0]),
    ]
    models = [[1, 0], [0, 1], [0, 0]]
    model = fairfed.aggregate([update(k, 40, models[k], **replies[k]) for k in range(3)])
    # The pooled difference is 0.7 - 0.6. The third client has none, so its accuracy is compared.
    gaps = np.array([0.3, 0.1, 100 / 120 - 0.8])
    assert fairfed.state["weights"] == pytest.approx(1 / 3 - gaps + gaps.mean())
    assert model["w"] == pytest.approx(fairfed.state["weights"][:2])

    turn = SimpleNamespace(
        group_sizes=np.array([40, 10, 20, 30]), device="cpu", settings=resolve_settings({})
    )
    step = step_with([1.0], groups=torch.tensor([1]))
    assert FairFed(turn).example_weights(step.batch) == 0.5 * 0.4 / 0.1


def test_fedntd_by_hand():
    teacher = nn.Linear(1, 3, bias=False)
    teacher.weight.data = torch.tensor([[0.0], [99.0], [0.0]])
    client = FedNTD(turn_with(teacher, fedntd_beta=0.5, fedntd_tau=2))
    logits = torch.tensor([[2 * math.log(3), -7.0, 0.0]] * 2)
    step = step_with([0.0], logits=logits, labels=torch.tensor([1, 1]), features=torch.ones(2, 1))
    divergence = 0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25)
    assert float(client.loss_term(step)) == pytest.approx(0.5 * 4 * divergence)


def test_fedprox_by_hand():
    turn = turn_with(fedprox_mu=0.1)
    client = FedProx(turn)
    for parameter in turn.parameters.values():
        parameter.data += 3
        parameter.grad = torch.ones_like(parameter)
    client.correct_gradients()
    assert [float(p.grad) for p in turn.parameters.values()] == pytest.approx([1.3, 1.3])


class ConstantGradient(TrainingHooks):
    def correct_gradients(self):
        for parameter in self.turn.parameters.values():
            parameter.grad.fill_(2)


class Zeros:
    def __len__(self):
        return 11

    def batches(self, parts, epoch):
        for rows in parts:
            yield Batch(torch.zeros(len(rows), 1), *[torch.zeros(len(rows), dtype=int)] * 2)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_scaffold_by_hand(momentum):
    """With a constant gradient of 2, the client's control becomes 2, whatever it was."""
    received = {CONTROL + "bias": np.array([0.5])}
    settings = {"momentum": momentum, "weight_decay": 0, "batch_size": 4, "local_epochs": 1}
    turn = turn_with(received=received, examples=Zeros(), learning_rate=0.1, **settings)
    turn.state[CONTROL + "bias"], before = np.array([1.5]), turn.model.bias.item()
    client = Scaffold(turn)
    Loop(turn, [ConstantGradient(turn), client]).take_steps()
    reply = client.reply()
    # Three steps on 2 + 0.5 - 1.5.
    assert before - turn.model.bias.item() == pytest.approx(0.561 if momentum else 0.3, abs=1e-6)
    assert turn.state[CONTROL + "bias"] == pytest.approx([2], abs=1e-5)

    scaffold = rule(ScaffoldRule)
    scaffold.aggregate([update(0, 10, [0, 0], **reply)])
    assert scaffold.instruct(1)[CONTROL + "bias"] == pytest.approx([0.25 * 0.5], abs=1e-5)


def test_scaffolds_control_stays_the_weighted_mean_of_the_clients(tmp_path):
    loop = round_loop(tmp_path, **TINY | {"method": "scaffold", "fraction_fit": 0.67})
    for _ in loop:
        states = [
            ClientState(tmp_path / "client-state" / str(k)).after(turn)
            for k, turn in enumerate(loop.progress.last_turns)
        ]
        for key, control in loop.runner.strategy.state.items():
            mean = sum(
                p * state.get(key, 0)
                for p, state in zip(loop.runner.strategy.shares, states, strict=True)
            )
            assert np.abs(control).max() > 1e-4 and np.abs(control - mean).max() < 1e-12


VECTORS = arrays(float, st.integers(1, 12), elements=st.floats(-100, 100))


@given(VECTORS, st.floats(0.1, 2), st.sampled_from([0, 0.001]))
def test_the_projection_is_the_nearest_point_of_the_simplex(vector, total, floor):
    point = project(vector, total, floor)
    assert point.sum() == pytest.approx(total) and point.min() >= floor
    # The nearest point of a convex set makes an obtuse angle with every corner.
    corners = floor + (total - floor * len(vector)) * np.eye(len(vector))
    assert ((corners - point) @ (vector - point)).max() < 1e-9


@given(VECTORS, st.floats(-1000, 1000))
def test_the_projection_is_idempotent_and_ignores_an_offset(vector, offset):
    point = project(vector)
    assert project(point) == pytest.approx(point, abs=1e-12)
    assert project(vector + offset) == pytest.approx(point, abs=1e-9)


STEPS = TINY | {"batch_size": 128}  # several a round, on the small sample


@pytest.fixture
def fedavg(small_sample, tmp_path, made={}):  # noqa: B006
    if not made:
        made |= final_model(tmp_path, **STEPS, method="fedavg")
    return made


@pytest.mark.parametrize(
    ("method", "limit"),
    [
        ("afl", "afl_step"),
        ("term", "term_tilt"),
        ("gifair", "gifair_fraction"),
        ("fedntd", "fedntd_beta"),
        ("fedprox", "fedprox_mu"),
        ("qfedavg", "qfedavg_q"),
        ("fedminmax", "fedminmax_step"),
    ],
)
def test_a_method_is_fedavg_in_its_limit_and_not_otherwise(method, limit, fedavg, tmp_path):
    assert distance(fedavg, final_model(tmp_path, **STEPS, method=method, **{limit: 0})) < 1e-7
    assert distance(fedavg, final_model(tmp_path, **STEPS, method=method)) > 1e-6


@pytest.mark.parametrize("limit", [{"rounds": 1}, {"num_clients": 1}])
def test_scaffold_is_fedavg_in_round_one_and_with_one_client(limit, small_sample, tmp_path):
    models = [final_model(tmp_path, **TINY | limit, method=name) for name in ("fedavg", "scaffold")]
    assert same_bits(*models)


def batch_norm_model(input_shape, num_classes):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 8), nn.BatchNorm1d(8), nn.Linear(8, num_classes)
    )


@pytest.mark.parametrize(
    "method",
    sorted(catalog.METHODS.keys() - {"fairfed", "fcfl", "local", "pooled", *catalog.EXACT}),
)
def test_each_method_joins_lipfed_with_batch_norm_and_absent_unequal_clients(
    method, small_sample, tmp_path
):
    nodes, settings = (
        RecordingEngine(),
        {"model": "test_baselines:batch_norm_model", "num_clients": 5},
    )
    name = method if method == "lipfed" else f"{method}+lipfed"
    settings |= {"method": name, "fraction_fit": 0.6, "batch_size": 64, "evaluate_every": 9}
    last = list(loop := round_loop(tmp_path, nodes, **TINY | settings))[-1]
    assert loop.score().evidence.counts.metrics()["accuracy"] > 0.25
    assert last.model["2.running_var"].min() > 0
    assert last.model["2.num_batches_tracked"].dtype == np.int64
    assert "constraint_held" in last.logged
    trained = [client for client, _, reply in nodes.traffic if reply.tensors]
    assert len(trained) == 9 and len(set(trained)) > 3


@pytest.mark.parametrize("method", ["afl+term", "scaffold+lipfed+qfedavg", "fedavg+afl"])
def test_two_server_rules_are_refused_with_the_reason(method):
    with pytest.raises(InputError, match="each is a server rule"):
        load_parts(method)


def test_a_stock_flower_strategy_can_be_the_server_rule(fedavg, tmp_path):
    stock = final_model(tmp_path, **STEPS, method="flwr.server.strategy:FedAvg")
    assert distance(fedavg, stock) < 1e-6


def test_a_users_own_baselines_file_is_not_hidden_by_ours(table, monkeypatch):
    monkeypatch.delitem(sys.modules, "baselines")
    Path("baselines.py").write_text("import lipfed_flwr\nclass Mine(lipfed_flwr.Method): pass\n")
    parts = load_parts("afl+baselines:Mine")
    forget_user_modules()
    assert [part.__name__ for part in parts] == ["AFL", "Mine"]
