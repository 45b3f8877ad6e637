"""Users' models in the forms that people write them."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from made_up import patients
from support import plan_for
from torch import nn

import lipfed_flwr
from lipfed_flwr import InputError


class Ending(nn.Linear):
    def __init__(self, inputs, outputs, end):
        super().__init__(inputs, outputs)
        self.end = end

    def forward(self, features):
        return self.end(super().forward(features))


def plain(shape, labels):
    return nn.Linear(shape[0], labels)


def squeezed(shape, labels):
    return Ending(shape[0], labels, torch.squeeze)


def lazy(shape, labels):
    return nn.LazyLinear(labels)


def masked(shape, labels):
    model = plain(shape, labels)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    return model


def one_logit(shape, labels):
    return Ending(shape[0], 1, torch.squeeze)


def softmax(shape, labels):
    return Ending(shape[0], labels, nn.Softmax(dim=1))


def sigmoid(shape, labels):
    return Ending(shape[0], 1, lambda z: z.sigmoid().squeeze())


def log_softmax(shape, labels):
    return Ending(shape[0], labels, nn.LogSoftmax(dim=1))


def pair(shape, labels):
    return Ending(shape[0], labels, lambda z: (z, z))


@pytest.fixture
def settings(tmp_path):
    patients()[["site", "age", "outcome"]].to_csv(tmp_path / "t.csv", index=False)
    given = {"dataset": "table", "data": tmp_path / "t.csv", "label": "outcome", "rounds": 3}
    given |= {"client_column": "site", "method": "fedavg", "learning_rate": 2, "engine": "local"}
    return lambda model: given | {"model": f"test_own_models:{model}"}


def test_these_forms_train_as_the_plain_one_does(settings, tmp_path, no_reports):
    one_row = patients(1)
    first, *others = (
        lipfed_flwr.run(**settings(name), out=tmp_path / name, quiet=True).predict(one_row)
        for name in ("plain", "squeezed", "lazy", "masked")
    )
    assert all(other.equals(first) for other in others)


def test_one_logit_is_that_of_the_second_label(settings, tmp_path, no_reports):
    run = lipfed_flwr.run(**settings("one_logit"), out=tmp_path / "run", quiet=True)
    age, row = run.task.table.columns["age"], patients(1).assign(age=25)
    logit = run.model.weight.item() * (25 - age.mean) / age.std + run.model.bias.item()
    assert run.predict(row)["p(well)"].item() == pytest.approx(1 / (1 + np.exp(-logit)))
    assert run.metrics["accuracy"] > 0.75


@pytest.mark.parametrize("name", ["softmax", "sigmoid", "log_softmax", "one_logit"])
def test_only_a_model_that_gives_probabilities_is_refused(name, settings):
    gives_them = name in ("softmax", "sigmoid")
    with pytest.raises(InputError, match=name) if gives_them else nullcontext():
        assert plan_for(**settings(name)).problems == []


def test_a_tuple_is_refused_with_the_remedy(settings):
    with pytest.raises(InputError, match=r"is a tuple, not a tensor.* only the logits"):
        plan_for(**settings("pair"))
