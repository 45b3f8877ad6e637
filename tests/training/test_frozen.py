"""A model with frozen parameters, of which only what trains is sent and stored."""

import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from lab import Lab, pin_rosters
from made_up import patients
from safetensors.numpy import load_file
from support import plan_for, round_loop
from torch import nn

import lipfed_flwr
from lipfed_flwr import InputError, Method, RunError
from lipfed_flwr.config import catalog
from lipfed_flwr.training.frozen import ModelMaker
from lipfed_flwr.training.weights import get_weights

pytestmark = pytest.mark.usefixtures("no_reports", "no_engine")
FROZEN = {"0.weight", "0.bias", "3.weight", "4.weight"}


def partly_frozen(shape, classes):
    """What is frozen differs at each call, and one such weight has two names."""
    hidden = [nn.Linear(8, 8, bias=False) for _ in range(2)]
    model = nn.Sequential(
        nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.Tanh(), *hidden, nn.Linear(8, classes)
    )
    model[4].weight = model[3].weight
    for layer in model[0], model[3]:
        layer.requires_grad_(False).weight.add_(
            torch.tensor(1e-3 * np.random.default_rng().random())
        )
    return model


def probe(shape, classes):
    body = nn.Sequential(nn.Linear(shape[0], 500), nn.LayerNorm(500)).requires_grad_(False)
    return nn.Sequential(body, nn.Linear(500, classes))


def vectors():
    return [([n % 2 + 0.5, n / 80], n % 2) for n in range(80)]


VECTORS = {"dataset": "test_frozen:vectors", "num_clients": 2, "rounds": 1}


def frozen_of(file):
    return {name: array.tobytes() for name, array in load_file(file).items() if name in FROZEN}


@pytest.fixture
def own(table):
    return table | {"model": "test_frozen:partly_frozen", "lipfed_warmup_rounds": 0}


@pytest.mark.parametrize(
    "method", sorted(catalog.METHODS.keys() - catalog.EXACT - {"fjord", "fcfl"})
)
def test_every_method_sends_what_trains_and_batch_norms_statistics(method, own):
    loop = round_loop("run", **own, method=method, evaluate_every=9, group_by="age:55")
    first = loop.whole_model
    *_, last = loop
    assert last.model.keys() == first.keys() - FROZEN and "1.running_mean" in last.model
    assert method == "local" or (last.model["5.weight"] != first["5.weight"]).any()


def half_frozen(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 8).requires_grad_(False), nn.Linear(8, classes))


@pytest.mark.parametrize("method", ["fjord", "fcfl"])
def test_methods_that_refuse_tied_weights_or_batch_norm_send_what_trains(method, table):
    loop = round_loop(
        "run", **table, model="test_frozen:half_frozen", method=method, group_by="age:55"
    )
    assert [*loop][-1].model.keys() == {"1.weight", "1.bias"}


def test_a_resumed_run_and_one_that_starts_from_it_keep_the_frozen_values(own):
    run = lipfed_flwr.run(**own | {"rounds": 1}, method="ditto", out="run")
    first = frozen_of("run/model.safetensors")
    assert first.keys() == FROZEN and run.model[3].weight is run.model[4].weight
    for file in [*Path("run").glob("checkpoints/round-*"), *Path("run").glob("site*/*")]:
        assert not [name for name in load_file(file) if name.endswith(tuple(FROZEN))]
    shutil.copytree("run", "lost")
    assert len(lipfed_flwr.run(resume="run", rounds=2).predict("p.csv")) == 90
    lipfed_flwr.run(**own, method="local", start_from="run", out="next")
    for file in "run/model.safetensors", *Path("next").glob("site*/*"):
        assert frozen_of(file) == first
    Path("lost/checkpoints/first-model.safetensors").unlink()
    with pytest.raises((InputError, RunError), match=r"first-model\.safetensors"):
        lipfed_flwr.run(resume="lost", rounds=2)


def test_a_run_whose_checkpoints_hold_the_whole_model_resumes(table, monkeypatch):
    settings = table | {"model": "test_frozen:probe", "method": "ditto+fedavgm"}
    with monkeypatch.context() as earlier:
        earlier.setattr("lipfed_flwr.server.model_trial.frozen_names", lambda *_: [])
        lipfed_flwr.run(**settings | {"rounds": 1}, out="old")
    old, new = lipfed_flwr.run(resume="old", rounds=2), lipfed_flwr.run(**settings, out="new")
    assert np.allclose(*(run.predict("p.csv").iloc[:, -1] for run in (old, new)), atol=1e-4)
    assert (old.rounds["bytes_to_clients"] > 2 * new.rounds["bytes_to_clients"]).all()


def test_nodes_get_the_servers_frozen_values_once(own, tmp_path, no_waiting):
    sites = [f"{name}.csv" for name in ("a", "b", "c")]
    for seed, name in enumerate(sites):
        patients(60, seed=seed)[["age", "outcome"]].to_csv(name, index=False)
    pin_rosters(tmp_path / "state", ["a", "b", "c"])
    shared = {"allow_code": own["model"], "secure_aggregation": True}
    lab, sent = Lab(tmp_path / "state", *({"data": name} | shared for name in sites)), []
    lab.on_request = lambda _, message: not sent.append("run.first-model" in repr(message.content))
    del own["data"], own["client_column"]
    run = lab.flwr_run(**own, method="ditto", num_clients=3, secure_aggregation=True, out="run")
    files = [*tmp_path.glob("state/*/runs/*/site-model.safetensors")]
    assert sum(sent) == len(files) == 3
    assert all(frozen_of(file) == frozen_of(run.path / "model.safetensors") for file in files)


def test_private_steps_leave_the_frozen_part_without_noise(tmp_path):
    loop = round_loop(
        tmp_path,
        **VECTORS,
        model="test_frozen:probe",
        dp_model_epsilon=5,
        dp_total_epsilon=1,
        method="fedavg",
    )
    assert [*loop][-1].model.keys() == {"1.weight", "1.bias"}


def test_the_bytes_are_those_of_each_clients_own_messages(table):
    runs = [
        lipfed_flwr.run(**table, method="fedavg", model="logistic", stack_clients=is_on)
        for is_on in (True, False)
    ]
    arrays, clients = get_weights(runs[0].model).values(), len(runs[0].task.clients)
    model = clients * sum(array.nbytes + 128 for array in arrays)  # with NumPy's header
    one, other = (run.rounds[["bytes_to_clients", "bytes_from_clients"]] for run in runs)
    assert one.equals(other) and one["bytes_from_clients"].tolist() == [model] * 2
    assert model <= one["bytes_to_clients"][0] <= model + 32 * clients


@pytest.mark.parametrize("has_closure", [False, True])
def test_copies_share_what_is_frozen_and_nothing_else(has_closure):
    def build():
        model = partly_frozen((3,), 2)
        model.extra = (lambda: model) if has_closure else None
        return model

    frozen = {name: a for name, a in get_weights(build()).items() if name in FROZEN}
    make = ModelMaker(build, frozen, shares=True)
    one, other = make(), deepcopy(make())
    assert np.array_equal(other[4].weight, frozen["3.weight"])
    assert one[0].weight.is_set_to(other[0].weight) and not one[5].weight.is_set_to(other[5].weight)


class WithTeacher(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)
        self.teacher = nn.Parameter(self.weight.detach().clone(), requires_grad=False)
        self.constant = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, features):
        self.teacher.data.lerp_(self.weight.data, 0.1 * self.training)
        return super().forward(features) * self.constant


def test_a_parameter_that_the_model_itself_changes_is_not_frozen(table):
    assert plan_for(**table, model="test_frozen:WithTeacher").frozen == ["constant"]


class Meddles(Method):
    def correct_gradients(self):
        self.turn.model[0].bias.data.add_(1)


def test_a_method_that_changes_what_is_frozen_is_stopped(own):
    with pytest.raises(RunError, match=r"0\.bias"):
        lipfed_flwr.run(**own, method="test_frozen:Meddles")
