import copy

import pytest
import torch
from support import QUIET, distance, plan_for
from torch.nn.functional import cross_entropy

from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import import_object
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.training import device
from lipfed_flwr.training.hooks import TrainingHooks, Turn
from lipfed_flwr.training.loop import Loop
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.networks import lenet
from lipfed_flwr.training.weights import get_weights


def make_turn(**settings):
    plan = plan_for(**settings)
    examples = open_data(plan.settings, QUIET).examples(plan.task, 0, "train")
    return Turn(plan.settings, plan.task, 0, 1, build_model(plan.settings, plan.task), examples)


class KeepBatches(TrainingHooks):
    def __init__(self, turn):
        super().__init__(turn)
        self.batches = []

    def transform_batch(self, batch):
        self.batches.append(batch)
        return batch


def test_the_loop_equals_pytorchs_own_sgd():
    turn = make_turn(
        model="mlp",
        local_epochs=2,
        batch_size=64,
        weight_decay=0.01,
        learning_rate=0.05,
        max_gradient_norm=0.5,
    )
    model, hook = copy.deepcopy(turn.model), KeepBatches(turn)
    Loop(turn, [hook]).take_steps()

    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    for features, labels, _ in hook.batches:
        optimiser.zero_grad()
        cross_entropy(model(features), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
    assert distance(get_weights(model), get_weights(turn.model)) < 1e-6
    assert turn.steps == 20


@pytest.mark.parametrize(
    ("batch_size", "sizes"), [(250, [250, 250, 100]), (599, [600]), (900, [600]), (1, [1] * 600)]
)
def test_an_epoch_sees_each_example_once_and_ends_on_no_lone_example(batch_size, sizes):
    turn = make_turn(model="logistic", local_epochs=1, batch_size=batch_size)
    hook = KeepBatches(turn)
    Loop(turn, [hook]).take_steps()
    assert [len(batch.labels) for batch in hook.batches] == sizes
    assert len(torch.cat([batch.features for batch in hook.batches]).unique(dim=0)) == 600


@pytest.mark.parametrize("name", catalog.MODELS)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 48, 35), (2, 5, 9)])
def test_every_model_takes_any_image_shape(name, shape):
    model = import_object(catalog.MODELS[name])(shape, 7)
    assert model(torch.rand(2, *shape)).shape == (2, 7)


def test_lenet_has_lenet5s_widths():
    layers = [layer for layer in lenet((1, 28, 28), 10) if hasattr(layer, "weight")]
    assert [len(layer.weight) for layer in layers] == [6, 16, 120, 84, 10]


def test_the_first_model_depends_on_the_seed_alone():
    first = get_weights(make_turn(seed=3).model)
    torch.manual_seed(99)
    assert distance(first, get_weights(make_turn(seed=3, method="afl").model)) == 0
    assert distance(first, get_weights(make_turn(seed=4).model)) > 0


def test_auto_takes_cuda_and_an_absent_device_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [device.choose_device(name).type for name in ("auto", "cpu")] == ["cuda", "cpu"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device.choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match="device is cuda, but"):
        device.choose_device("cuda")
