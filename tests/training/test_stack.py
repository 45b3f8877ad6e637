"""Clients that train in one step end where they would have ended in turn."""

import numpy as np
import pytest
import torch
from made_up import patients
from safetensors.numpy import load_file
from support import TINY, distance, model_bytes, plan_for
from torch import nn

import lipfed_flwr
from lipfed_flwr import Method, RunError
from lipfed_flwr.client import turns
from lipfed_flwr.config import catalog
from lipfed_flwr.server import model_trial
from lipfed_flwr.training.stack import can_be_stacked

pytestmark = pytest.mark.usefixtures("no_reports")
SIZES = [31, 33, 70, 160]  # under a batch, a last batch of one, and several batches


@pytest.fixture
def sites(tmp_path):
    table = patients(sum(SIZES))[["age", "sex", "outcome"]]
    table["site"] = np.repeat(list("abcd"), SIZES)
    table.to_csv(tmp_path / "p.csv", index=False)
    data = {"data": tmp_path / "p.csv", "label": "outcome", "client_column": "site"}
    return data | {"dataset": "table", "rounds": 2, "batch_size": 25, "quiet": True}


@pytest.fixture
def stacks(monkeypatch):
    """The size of each stack that has trained."""
    sizes, together = [], turns.train_together

    def counted(members, *rest):
        trained = together(members, *rest)
        sizes.append(len(members))
        return trained

    monkeypatch.setattr(turns, "train_together", counted)
    return sizes


def assert_alike(out, stack_clients="auto", **settings):
    ways = {"stacked": stack_clients, "in-turn": False}
    runs = [lipfed_flwr.run(out=out / k, stack_clients=v, **settings) for k, v in ways.items()]
    models = [load_file(run.path / "model.safetensors") for run in runs]
    assert distance(*models) < 1e-5 < max(abs(array).max() for array in models[0].values())
    stacked, in_turn = (run.rounds.drop(columns="seconds").select_dtypes("number") for run in runs)
    np.testing.assert_allclose(stacked, in_turn, atol=1e-4)


class Focal(Method):
    """Its weights follow the model as it trains, the step and the batch's own mean."""

    def example_weights(self, batch):
        with torch.no_grad():
            right = (
                self.turn.model(batch.features).softmax(1).gather(1, batch.labels[:, None])[:, 0]
            )
        return (1 - right) / (1 - right).mean() * (1 + self.turn.steps % 2)


class Freezes(Method):
    def __init__(self, turn):
        super().__init__(turn)
        turn.model[1].bias.requires_grad_(False)


class DropsOut(Method):
    def __init__(self, turn):
        super().__init__(turn)
        turn.model.append(nn.Dropout())


class AsksForAPull(lipfed_flwr.FedAvg):
    def instruct(self, client):
        return {"proximal_mu": 1.0}


class FailsAtOneSite(Method):
    def example_weights(self, batch):
        return torch.full(batch.labels.shape, np.inf if self.turn.client == 2 else 1.0)


@pytest.mark.parametrize(
    "settings",
    [
        {"lipfed_warmup_rounds": 1, "rounds": 3, "group_by": "sex", "hide_below": 10},
        {
            "model": "mlp",
            "max_gradient_norm": 0.05,
            "class_weight": "balanced",
            "weight_decay": 0.1,
        },
        {"local_steps": 0, "local_epochs": 2, "momentum": 0.9, "weight_decay": 0.1},
        {"optimizer": "adamw", "local_steps": 0, "fraction_fit": 0.75},
        {"secure_aggregation": True},
        {"method": "test_stack:Focal", "local_steps": 0},
    ],
    ids=str,
)
def test_a_stack_ends_where_its_clients_would_alone(sites, stacks, tmp_path, settings):
    assert_alike(tmp_path, **sites | settings)
    assert len(stacks) == (sites | settings)["rounds"]


def test_a_stack_sends_the_noisy_statistics_that_its_clients_would(stacks, tmp_path):
    assert_alike(tmp_path, dp_epsilon=5, quiet=True, divide_test=True, **TINY | {"batch_size": 64})
    assert stacks == [3, 3, 3]


def test_sites_finish_together_as_they_would_alone(tmp_path, monkeypatch):
    table = patients(1200)[["site", "age", "ward", "outcome"]]
    is_odd = table["site"] == "North"  # there the ward matters, so finishing helps
    table["outcome"] = table["outcome"].mask(is_odd & (table["ward"] == "a"), "well")
    table.to_csv(tmp_path / "p.csv", index=False)
    settings = {"dataset": "table", "data": tmp_path / "p.csv", "label": "outcome", "rounds": 2}
    settings |= {"client_column": "site", "method": "adapt", "adapt_steps": 30, "quiet": True}
    alone = lipfed_flwr.run(out=tmp_path / "alone", stack_clients=False, **settings)
    monkeypatch.delattr(Method, "train")
    together = lipfed_flwr.run(out=tmp_path / "together", **settings)
    files = [sorted(run.path.glob("site*/*.safetensors")) for run in (alone, together)]
    models = [(load_file(one), load_file(other)) for one, other in zip(*files, strict=True)]
    assert len(models) == 3 and any(any("weight" in name for name in one) for one, _ in models)
    assert all(one.keys() == other.keys() for one, other in models)
    assert max(distance(one, other) for one, other in models if one) < 1e-5


def test_every_built_in_method_that_can_be_stacked_gives_its_own_result(sites, stacks, tmp_path):
    sites["group_by"] = "sex"
    del sites["quiet"]
    plain = [
        name for name in catalog.METHODS if name not in ("levelup", "fjord", "regression", "mixed")
    ]
    stacked = {name for name in plain if plan_for(method=name, **sites).stack_size > 1}
    assert {"fedavg", "lipfed", "adapt", "afl", "fairfed", "fedminmax"} <= stacked
    assert not stacked & {"fedprox", "scaffold", "local", "pooled", "mwr"}
    assert plan_for(lipfed_barrier="minibatch", **sites).stack_size == 1
    for name in stacked - {"lipfed"}:
        assert_alike(tmp_path / name, method=name, quiet=True, **sites)
    assert len(stacks) == 2 * len(stacked - {"lipfed"})


@pytest.mark.parametrize("model", ["lenet", "vgg"])
def test_convolutions_are_stacked_on_a_cpu_only_when_asked(model, stacks, tmp_path):
    settings = TINY | {"model": model, "rounds": 1, "batch_size": 8, "local_steps": 2}
    assert plan_for(**settings).stack_size == 1
    assert_alike(tmp_path, stack_clients=True, quiet=True, divide_test=True, **settings)
    assert stacks == [3]


def test_on_a_gpu_the_timed_choice_is_stored_and_a_resume_keeps_it(monkeypatch, stacks, tmp_path):
    settings = TINY | {"model": "lenet", "rounds": 1, "batch_size": 8, "local_steps": 1}
    plan = plan_for(**settings)
    answer = model_trial.stacking_is_faster(plan.settings, plan.task, torch.device("cpu"), 2)
    assert answer in (True, False)
    monkeypatch.setattr(model_trial, "choose_device", lambda _: torch.device("cuda"))
    for is_faster, more in ((True, {}), (False, {"rounds": 2, "resume": True})):
        monkeypatch.setattr(model_trial, "_timed", {})
        monkeypatch.setattr(model_trial, "stacking_is_faster", lambda *_, said=is_faster: said)
        run = lipfed_flwr.run(out=tmp_path, quiet=True, divide_test=True, **settings | more)
        assert run.settings["stack-clients"] is True
    assert stacks == [3, 3]


def test_the_number_of_workers_changes_no_bit(sites, monkeypatch, tmp_path):
    monkeypatch.setattr(model_trial, "_MOST_CLIENTS", 2)
    runs = [lipfed_flwr.run(out=tmp_path / str(n), parallel_clients=n, **sites) for n in (1, 2)]
    assert model_bytes(runs[0].path) == model_bytes(runs[1].path)


@pytest.mark.parametrize("name", ["Freezes", "DropsOut", "AsksForAPull"])
def test_a_method_that_turns_out_to_do_more_trains_in_turn(sites, stacks, tmp_path, name):
    assert_alike(tmp_path, method=f"test_stack:{name}", **sites)
    assert not stacks


def test_a_fault_in_a_stack_is_put_down_to_its_client(sites, tmp_path):
    with pytest.raises(RunError, match="Client c failed") as caught:
        lipfed_flwr.run(out=tmp_path / "run", method="test_stack:FailsAtOneSite", **sites)
    assert "Also" not in str(caught.value)


def test_only_layers_that_keep_examples_apart_and_draw_nothing_are_stacked():
    def with_layer(layer):
        return nn.Sequential(nn.Linear(2, 2), layer)

    assert can_be_stacked(with_layer(nn.Tanh()))
    hooked, tied = nn.Tanh(), with_layer(nn.Linear(2, 2))
    hooked.register_forward_hook(print)
    tied[1].weight = tied[0].weight
    others = nn.Dropout(), nn.BatchNorm1d(2), nn.Softmax(0), type("Own", (nn.Tanh,), {})(), hooked
    assert not any(map(can_be_stacked, [tied, *map(with_layer, others)]))
