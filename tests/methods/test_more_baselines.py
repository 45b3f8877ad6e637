"""FjORD, FCFL, DRFA, FedMGDA+ and MWR: a round worked by hand, the FedAvg limit, and refusals."""

import math
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from support import TINY, RecordingEngine, distance, final_model, plan_for, round_loop
from test_baselines import PAIR, ConstantGradient, Zeros, rule, turn_with, update, weighted_loss
from torch import nn

import lipfed_flwr
from baselines import drfa, fcfl, fjord, mwr
from baselines.fedmgda import FedMGDA
from lipfed_flwr import Batch, FedAvg, InputError, Method, Step, Task
from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import import_object
from lipfed_flwr.core.payload import unpack
from lipfed_flwr.training.loop import Loop
from lipfed_flwr.training.prepared import DenseExamples

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "small_sample")
DRFA, FCFL, FjORD, MWR = drfa.DRFA, fcfl.FCFL, fjord.FjORD, mwr.MWR
BINARY = Task(clients=["a"], labels=["no", "yes"], groups=list("pqrs"), input_shape=(1,))


def rule_of(method, *sizes, **settings):
    return rule(method.server_rule, *sizes, method=f"{__name__}:{method.__name__}", **settings)


def linear(*weights):
    layer = nn.Linear(1, len(weights), bias=False)
    layer.weight.data = torch.tensor(weights)[:, None].float()
    return layer


def rows(features, labels, groups=None):
    columns = torch.tensor(features)[:, None].float(), torch.tensor(labels)
    return DenseExamples.of(Batch(*columns, torch.tensor(groups or labels)))


@pytest.fixture
def sites(tmp_path):
    """Sites of 24, 48 and 96 training rows with as many of each label. The label goes with sex."""
    random, site = np.random.default_rng(0), np.repeat(list("abc"), [32, 64, 128])
    label = np.arange(len(site)) % 2
    table = pd.DataFrame({"site": site, "label": label, "x": random.normal(label)})
    table["sex"] = np.where(random.random(len(site)) < 0.35 + 0.3 * label, "F", "M")
    table["z"] = random.normal(table["sex"] == "F", 0.3)
    table["ward"] = np.where(site == "a", "east", "west")
    table["part"] = np.where(np.arange(len(site)) % 8 < 6, "train", "test")
    table.to_csv(tmp_path / "sites.csv", index=False)
    names = {"label": "label", "client_column": "site", "split_column": "part"}
    return {"dataset": "table", "data": tmp_path / "sites.csv", "rounds": 4, **names}


def test_fedmgda_by_hand():
    # The directions are at a right angle, so the shortest mixture is even. The median length is 6.
    for radius, mixture in {1: [0.5, 0.5], 0.1: [0.35, 0.65], 0: [0.25, 0.75]}.items():
        model = rule(FedMGDA, fedmgda_radius=radius).aggregate([*PAIR, update(2, 0.1, [0, 0])])
        assert model["w"] == pytest.approx(6 * np.array(mixture), abs=1e-5)
    model = rule(FedMGDA, fedmgda_radius=0, fedmgda_step=2).aggregate(PAIR)
    assert (model["w"].tolist(), model["variance"], model["batches"]) == ([3, 9], 4, 200)
    assert rule(FedMGDA).aggregate([update(0, 10, [0, 0])])["w"].tolist() == [0, 0]


def test_fedmgda_at_radius_1_goes_against_no_client():
    random = np.random.default_rng(0)
    for number in [1, 2, 3, 5, 20] * 4:
        models = random.normal([0.7, 0], size=(number, 2)) * random.exponential(size=(number, 1))
        updates = [update(k, 1 + k * k, model) for k, model in enumerate(models)]
        assert (models @ rule(FedMGDA, fedmgda_radius=1).aggregate(updates)["w"]).min() > -1e-5


def with_snapshot(client, w, snapshot, loss):
    arrays = {drfa.SNAPSHOT + n: a for n, a in update(0, 0, snapshot).weights.items()}
    return update(client, 10, w, **arrays, **{drfa.LOSS: loss})


def test_drfa_by_hand():
    server = rule_of(DRFA, [[10], [30], [60]], drfa_step=0.1)
    replies = [with_snapshot(0, [4, 0], [2, 0], 2.0), with_snapshot(1, [0, 8], [0, 4], 1.0)]
    assert server.aggregate(replies)["w"] == pytest.approx([1, 6])
    first = server.instruct(0)
    assert first[drfa.SNAPSHOT + "w"] == pytest.approx([0.5, 3])
    server.round = 2
    assert server.instruct(0)[drfa.MOMENT] == server.instruct(1)[drfa.MOMENT] != first[drfa.MOMENT]
    # v = (3 / 2) (2, 1, 0), and (0.4, 0.45, 0.6) sums to 1.45, so each entry loses 0.15.
    assert server.aggregate(replies)["w"] == pytest.approx(np.array([0.25 * 4, 0.3 * 8]) / 0.55)
    assert server.state["mixture"] == pytest.approx([0.25, 0.3, 0.45])


@pytest.mark.parametrize(("moment", "steps"), [(0, 1), (0.2, 2), (0.6, 4), (0.99, 6)])
def test_drfa_takes_its_snapshot_after_the_step_in_which_the_moment_falls(moment, steps):
    settings = {"momentum": 0, "weight_decay": 0, "batch_size": 4, "learning_rate": 0.1}
    turn = turn_with(received={drfa.MOMENT: moment}, examples=Zeros(), local_epochs=2, **settings)
    before, client = turn.model.bias.item(), DRFA(turn)
    Loop(turn, [ConstantGradient(turn), client]).take_steps()
    assert before - client.reply()[drfa.SNAPSHOT + "bias"] == pytest.approx([0.2 * steps], abs=1e-6)


def test_drfa_reports_the_loss_of_the_snapshot_and_not_of_its_model():
    received = {drfa.MOMENT: 0, drfa.SNAPSHOT + "weight": np.array([[0], [math.log(3)]], "float32")}
    client = DRFA(turn_with(linear(0, 0), received, rows([1, 1], [0, 1])))
    assert client.reply()[drfa.LOSS] == pytest.approx((math.log(4) + math.log(4 / 3)) / 2)


def test_mwr_by_hand():
    # The model gives the three labels 0.25, 0.5 and 0.25, and the client lacks the third.
    model, examples = linear(0, math.log(2), 0), rows([1] * 4, [0, 1, 1, 1])
    reply = MWR(turn_with(model, {mwr.MEASURE: True}, examples)).reply()
    server = rule_of(MWR, mwr_warmup_rounds=1)
    assert server.instruct(0) == {mwr.MEASURE: False}
    server.round = 2
    assert server.instruct(0) == {mwr.MEASURE: True}
    other = {mwr.PROBABILITIES: np.array([0.25, 0, 0.75])}
    server.aggregate([update(0, 10, [0, 0], **reply), update(1, 30, [0, 0], **other)])
    assert server.instruct(0)[mwr.IMPORTANCE] == pytest.approx([0.4, 0.4, 0.2])

    # The losses are ln 4 and ln 2, so each turn doubles the first label's weight against the second.
    turn = turn_with(model, server.instruct(0), examples, mwr_step=1, mwr_penalty=0.1)
    step = Step(examples.batch(np.arange(4)), None, torch.tensor([9.0, 1, 2, 3]))
    for first in (2 / 3, 4 / 5):
        assert float(weighted_loss(step, [MWR(turn)])) == pytest.approx(first * 9 + (1 - first) * 2)
    assert MWR(turn).loss_term(step).item() == pytest.approx(0.1 * math.log(2))

    # Here the best label's TPR is 2 / 3.
    examples = rows([1, 1, 1, -1], [0, 1, 1, 1])
    for least, rests in {0.7: True, 0.6: False}.items():
        client = MWR(turn_with(model, server.instruct(0), examples, mwr_min_tpr=least))
        assert (float(weighted_loss(step, [client])) == pytest.approx(5.5)) == rests


def gradients(client, loss, gradient, disparity=None, of_disparity=None):
    reply = {fcfl.LOSS: loss, fcfl.LOSS + fcfl.GRADIENT: np.array(gradient, float)}
    if disparity is not None:
        reply |= {fcfl.DISPARITY: disparity, fcfl.DISPARITY + fcfl.GRADIENT: np.array(of_disparity)}
    return update(client, 10 + 20 * client, [0, 0], **reply)


@pytest.mark.parametrize("scale", [1, 1e-6])
@pytest.mark.parametrize(
    ("first_stage", "budget", "direction"),
    [
        (1, 0.3, [3, 1]),  # g_F: the losses differ by t ln 3, so their weights are 3 / 4 and 1 / 4
        (1, 0.1, [-1, 3]),  # halfway to g_B, where d.g_F = 0
        (0, 0.3, [4, 0]),  # the longer gradient, which goes against neither
        (0, 0.1, [12 / 7, 12 / 7]),  # as much of the longer gradient as d.g_B >= 0 allows
    ],
)
def test_fcfls_server_by_hand(first_stage, budget, direction, scale):
    settings = {"fcfl_first_stage_rounds": first_stage, "fcfl_budget": budget, "fcfl_step": 2}
    server, second = rule_of(FCFL, **settings), 4 if first_stage else 3
    replies = [
        gradients(0, 1 + 0.5 * math.log(3), [4 * scale, 0], 0.2, [-5 * scale, 5 * scale]),
        gradients(1, 1.0, [0, second * scale]),
    ]
    found = server.aggregate(replies)["w"] / (-2 * scale)
    assert found == pytest.approx(direction, abs=1e-6)
    # 0.1 |g_F| = 0.32 and 0.1 |g_B| = 0.71, against temperatures of 0.5.
    cooled = [0.005, 0.5 if scale == 1 else 0.005] if first_stage else [0.5, 0.5]
    assert server.state["temperatures"] == pytest.approx(cooled)


@pytest.mark.parametrize(("metric", "gap"), [("opportunity", 0.25), ("parity", 0.125)])
def test_fcfls_client_by_hand(metric, gap):
    # Only the positive rows of the second value have a logit: 0.1 ln 3, for a score of 3 / 4.
    groups, logit = [0, 1, 2, 3] * 200, 0.1 * math.log(3)
    examples = rows([0, 0, 0, 1] * 200, [0, 0, 1, 1] * 200, groups)
    turn = turn_with(linear(0, logit), examples=examples, fcfl_metric=metric)
    turn.task, turn.class_weights = BINARY, np.array([1.0, 2.0])
    reply, wrong = FCFL(turn).reply(), 1 / (1 + math.exp(logit))
    assert reply[fcfl.LOSS] == pytest.approx(math.log(2) - math.log(1 - wrong) / 2)
    assert reply[fcfl.LOSS + fcfl.GRADIENT] == pytest.approx([wrong / 2, -wrong / 2], rel=1e-5)
    slope = 10 * 0.75 * 0.25 * gap / 0.25
    assert reply[fcfl.DISPARITY] == pytest.approx(gap, rel=1e-5)
    assert reply[fcfl.DISPARITY + fcfl.GRADIENT] == pytest.approx([-slope, slope], rel=1e-5)

    turn.examples = rows([1] * 13, [1] * 13, [2] * 9 + [3] * 4)
    assert fcfl.DISPARITY not in FCFL(turn).reply()


def test_fcfl_holds_a_disparity_to_its_budget_and_still_learns(sites, tmp_path):
    settings = sites | {"method": "fcfl", "group_by": "sex", "fcfl_metric": "parity", "rounds": 30}
    settings |= {"fcfl_step": 0.1}
    free, held = (
        list(round_loop(tmp_path / str(b), **settings, fcfl_budget=b, evaluate_every=99))[-1].logged
        for b in (1, 0.1)
    )
    assert held["worst_training_disparity"] < 0.2 < 0.4 < free["worst_training_disparity"]
    assert held["worst_training_loss"] < math.log(2) - 0.02


def test_fjords_server_by_hand():
    server = rule_of(FjORD)
    server.model = server.model | {"w": np.array([7.0, 7.0])}
    kept = {fjord.KEPT + "w": np.array([1]), fjord.KEPT + "variance": np.array([0])}
    narrow, whole = update(0, 10, [4, 99], variance=99, **kept), update(1, 30, [0, 8], variance=5)
    for updates, w, variance in (([narrow, whole], [1, 8], 5), ([narrow], [4, 7], 1)):
        model = server.aggregate(updates)
        assert (model["w"].tolist(), model["variance"]) == (w, variance)


def test_fjords_caps_are_even_and_follow_the_seed_but_not_the_round_or_the_noise():
    servers = [rule_of(FjORD, [[1]] * 10, seed=seed) for seed in [0, *range(200)]]
    servers[0].round = 5
    caps = np.array([[server.instruct(k)[fjord.CAP] for k in range(10)] for server in servers])
    assert (np.sort(caps) == np.repeat([0.2, 0.4, 0.6, 0.8, 1], 2)).all()
    assert (caps[0] == caps[1]).all() and np.abs(caps.mean(axis=0) - 0.6).max() < 0.06
    assert rule_of(FjORD, [[1]]).instruct(0) == {fjord.CAP: 1}


@pytest.mark.parametrize(("distil", "seen"), [(False, {1, 2}), (True, {2})])
def test_fjords_client_by_hand(distil, seen):
    # Each hidden unit adds ln 3 to the first logit.
    model = nn.Sequential(linear(*[1] * 5), nn.Linear(5, 2, bias=False))
    model[1].weight.data = torch.tensor([[math.log(3)] * 5, [0] * 5])
    client = FjORD(turn_with(model, {fjord.CAP: 0.4}, fjord_distil=distil))
    batch, units, terms = rows([1], [0]).batch(np.arange(1)), set(), set()
    for _ in range(20):
        logits = client.training_logits(client.transform_batch(batch))
        units.add(round(logits[0, 0].item() / math.log(3)))
        if (term := client.loss_term(Step(batch, logits, None))) is not None:
            terms.add(term.item())
            # The teacher's second unit gets no gradient.
            assert torch.autograd.grad(term, model[0].weight)[0].count_nonzero() == 1
    assert units == seen
    assert [*terms] == pytest.approx([0.9 * math.log(4 / 3) + 0.1 * math.log(4)] * distil)
    shapes = {name.removeprefix(fjord.KEPT): list(s) for name, s in client.reply().items()}
    assert shapes == {"0.weight": [2, 1], "1.weight": [2, 2]}


@pytest.mark.parametrize("name", catalog.MODELS)
def test_a_submodel_is_the_model_with_the_other_units_silenced(name):
    torch.manual_seed(0)
    model = import_object(catalog.MODELS[name])((1, 16, 16), 3)
    for layer in model.modules():  # nothing random, but a batch's own statistics
        layer.training = isinstance(layer, nn.BatchNorm2d)
    shapes, images = fjord.narrowed(model, 0.4), torch.rand(4, 1, 16, 16)
    before, silenced = deepcopy(model.state_dict()), deepcopy(model)
    for key, parameter in silenced.named_parameters():
        mask = torch.zeros_like(parameter)
        mask[tuple(map(slice, shapes.get(key, ())))] = 1
        parameter.data *= mask
    logits = fjord.submodel_logits(model, shapes, images)
    assert bool(shapes) == (name != "logistic")
    if name == "vgg":  # GroupNorm would count the silenced channels
        assert (shapes["0.weight"], shapes["13.weight"]) == ([8, 1, 3, 3], [52, 28 * 4])
    else:
        assert torch.allclose(logits, silenced(images), atol=1e-3)
    assert all(torch.equal(v, before[k]) for k, v in model.state_dict().items() if "running" in k)


class Unweighted(FedAvg):
    def aggregate(self, updates):
        return self.average(updates, [1] * len(updates))


class EqualImportance(MWR):
    def __init__(self, turn):
        turn.received[mwr.IMPORTANCE] = np.full(2, 0.5)
        super().__init__(turn)


@pytest.mark.parametrize(
    ("method", "limit"),
    [
        ("drfa", {"drfa_step": 0}),
        ("fedmgda", {"fedmgda_radius": 0, "fedmgda_normalise": False}),
        ("fjord", {"fjord_narrowest": 1}),
        (f"{__name__}:EqualImportance", {"mwr_step": 0, "mwr_penalty": 0}),
    ],
)
def test_a_method_is_fedavg_in_its_limit_and_not_otherwise(method, limit, sites, tmp_path):
    sites |= {"model": "mlp", "batch_size": 16, "mwr_min_tpr": 0, "drfa_step": 1}
    fedavg = final_model(tmp_path, **sites, method="fedavg")
    assert distance(fedavg, final_model(tmp_path, **sites | limit, method=method)) < 1e-7
    assert distance(fedavg, final_model(tmp_path, **sites, method=method)) > 1e-5


def test_fcfl_without_a_disparity_and_with_a_flat_maximum_is_unweighted_fedsgd(sites, tmp_path):
    sites |= {"group_by": "ward", "momentum": 0, "weight_decay": 0, "learning_rate": 0.03}
    sites |= {"schedule": "constant"}
    plain = final_model(tmp_path, **sites, method=f"{__name__}:Unweighted", server_momentum=0)
    nodes, limit = RecordingEngine(), {"fcfl_temperature": 1e9, "fcfl_cooling": 1}
    model = list(round_loop(tmp_path, nodes, **sites, **limit, method="fcfl"))[-1].model
    assert distance(plain, model) < 1e-7
    assert distance(plain, final_model(tmp_path, **sites, method="fcfl")) > 1e-5
    fits = [(request, reply) for _, request, reply in nodes.traffic if reply.tensors]
    assert len(fits) == 12 and all(list(a.tensors) == list(b.tensors) for a, b in fits)


@pytest.mark.parametrize("method", ["fjord", "fcfl", "drfa+lipfed", "fedmgda", "mwr+lipfed"])
def test_an_interrupted_run_with_absent_clients_resumes_to_the_same_bits(method, sites, tmp_path):
    settings = sites | {"method": method, "model": "mlp", "group_by": "sex", "fraction_fit": 0.67}
    settings |= {"rounds": 5, "mwr_warmup_rounds": 0, "mwr_min_tpr": 0, "batch_size": 16}
    settings |= {"fcfl_first_stage_rounds": 4, "quiet": True}

    def stop(run, round, figures):
        if round == 2:
            raise KeyboardInterrupt

    whole = lipfed_flwr.run(out=tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        lipfed_flwr.run(out=tmp_path / "cut", on_round=stop, **settings)
    assert 2 <= lipfed_flwr.load(tmp_path / "cut").summary["rounds_completed"] < 4
    resumed = lipfed_flwr.run(resume=tmp_path / "cut", quiet=True)
    assert len({(run.path / "model.safetensors").read_bytes() for run in (whole, resumed)}) == 1


@pytest.mark.parametrize(
    ("method", "key", "values"),
    [
        (DRFA, drfa.LOSS, [-1.0, "low", np.ones(2)]),
        (DRFA, drfa.SNAPSHOT + "1.bias", [np.ones(3, "float32"), np.ones(128, int), 1.0]),
        (FCFL, fcfl.DISPARITY, [1.5, -0.1, np.ones(2)]),
        (FCFL, fcfl.LOSS + fcfl.GRADIENT, [np.ones(3), 1.0]),
        (FjORD, fjord.KEPT + "1.bias", [np.array(v) for v in ([129], [-1], [1.5], [1, 1])]),
        (MWR, mwr.PROBABILITIES, [np.array(v) for v in ([0.5, 0.6], [-1.0, 2.0], [1.0])]),
    ],
)
def test_an_impossible_reply_is_rejected(method, key, values, sites, tmp_path):
    settings = sites | {"model": "mlp", "group_by": "sex", "rounds": 1, "mwr_warmup_rounds": 0}
    loop = round_loop(
        tmp_path, nodes := RecordingEngine(), **settings, method=method.__name__.lower()
    )
    list(loop)
    reply = unpack(nodes.traffic[-1][2].metrics)
    method.check_reply(reply, 0, loop.setup)
    for value in values:
        with pytest.raises(ValueError, match=key.removeprefix(drfa.SNAPSHOT)):
            method.check_reply(reply | {key: value}, 0, loop.setup)


def layer_norm_model(input_shape, num_classes):
    return nn.Sequential(nn.Linear(*input_shape, 8), nn.LayerNorm(8), nn.Linear(8, num_classes))


def batch_norm_model(input_shape, num_classes):
    return nn.Sequential(nn.Linear(*input_shape, 8), nn.BatchNorm1d(8), nn.Linear(8, num_classes))


class OtherLogits(Method):
    def training_logits(self, batch):
        return -self.turn.model(batch.features)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "fcfl", "group_by": None}, "fcfl needs two labels, and group-by"),
        ({"method": "fcfl", "optimizer": "adam"}, "SGD alone"),
        ({"method": "fcfl+lipfed"}, "has no local training"),
        ({"method": "fcfl", "model": f"{__name__}:batch_norm_model"}, "never learn its statistics"),
        ({"method": "fjord", "model": f"{__name__}:layer_norm_model"}, "cannot narrow the model"),
        ({"method": "fjord+fedbn"}, "train only a part"),
        ({"method": f"fjord+{__name__}:OtherLogits"}, "both give the logits"),
    ],
)
def test_what_cannot_work_is_refused_before_training(settings, cause, sites):
    with pytest.raises(InputError, match=cause):
        plan_for(**sites | {"group_by": "sex"} | settings)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"method": "fjord"}, "FjORD is FedAvg here"),
        ({"method": "fcfl"}, "hundreds of rounds"),
        ({"method": "mwr", "rounds": 3}, "this run is FedAvg"),
        ({"method": "mwr", "class_weight": "balanced"}, "raised twice"),
    ],
)
def test_a_run_that_would_mislead_gets_a_warning(settings, warning, sites):
    assert warning in str(plan_for(**sites | {"group_by": "sex"} | settings).problems)


def test_privacy_refuses_the_methods_that_send_exact_statistics(tmp_path):
    settings = TINY | {"dp_epsilon": 1, "model": "mlp", "rounds": 1}
    for method in ("fcfl", "drfa", "mwr"):
        with pytest.raises(InputError, match="which no noise covers"):
            plan_for(**settings, method=method)
    for method in ("fjord", "fedmgda"):
        assert final_model(tmp_path / method, **settings, method=method)
