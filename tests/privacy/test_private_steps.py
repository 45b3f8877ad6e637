"""DP-SGD's steps: each example's gradient, what one record can change, the noise, and its price."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn.functional import cross_entropy

from lipfed_flwr import Batch, InputError, Method, RunError, Task, Turn
from lipfed_flwr.config.private_training import PRIVATE_METHODS
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.methods.composition import load_parts
from lipfed_flwr.privacy.accounting import mechanism_for, noise_multiplier
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.prepared import DenseExamples
from lipfed_flwr.training.private.steps import Mechanism, PrivateSteps, SecretStream, check_model
from lipfed_flwr.training.statistics import Released

KEY = bytes(range(32))
PRIVATE = {"dp_model_epsilon": 3, "dp_total_epsilon": 1, "method": "fedavg", "model": "logistic"}
PLAIN_STEP = {"learning_rate": 1, "momentum": 0, "weight_decay": 0, "max_gradient_norm": 0.5}


class Recurrent(nn.Module):
    def __init__(self, shape, labels):
        super().__init__()
        self.rows, self.last = nn.GRU(shape[2], 3, batch_first=True), nn.Linear(3, labels)

    def forward(self, images):
        return self.last(self.rows(images[:, 0])[0][:, -1])


def mixing(shape, labels):
    """Its first layer mixes the examples of a batch, and its weights are channels-last."""
    (centre := nn.Identity()).register_forward_hook(lambda _, __, x: x - x.mean(dim=0) / 2)
    layers = centre, nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True), nn.Conv2d(2, labels, shape[1] - 2)
    return nn.Sequential(*layers, nn.Flatten()).to(memory_format=torch.channels_last)


def tied(shape, labels):
    first, twice = nn.Linear(math.prod(shape), labels), nn.Linear(labels, labels)
    return nn.Sequential(nn.Flatten(), first, twice, nn.Tanh(), twice)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, features):
        self.mean += features.mean(dim=0)
        return super().forward(features)


def records(number, labels=2, side=8):
    generator = torch.Generator().manual_seed(0)
    groups = torch.arange(number) % (2 * labels)
    return Batch(torch.randn(number, 1, side, side, generator=generator), groups // 2, groups)


def turn_on(batch, labels=2, received=None, **settings):
    settings = resolve_settings(PRIVATE | PLAIN_STEP | settings)
    names = [str(each) for each in range(2 * labels)]
    shape = tuple(batch.features.shape[1:])
    task = Task(clients=["a"], labels=names[:labels], groups=names, input_shape=shape)
    model, examples = build_model(settings, task), DenseExamples.of(batch)
    released = Released(np.array([20, 90, 50, 0]), {}, {})
    return Turn(settings, task, 0, 1, model, examples, received or {}, released=released)


def flat(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def moved(turn, hooks=(), noise=0.0, rate=1.0, batch_size=1, steps=1):
    """With the plain step, and a batch size of 1, this is the sum of the steps' sums."""
    start, mechanism = flat(turn.model), Mechanism(noise, rate, batch_size, steps, rounds=1)
    PrivateSteps(mechanism, turn, hooks, KEY).take_steps()
    return start - flat(turn.model)


def gradient_alone(model, batch, row):
    (model := deepcopy(model).to(memory_format=torch.contiguous_format)).zero_grad()
    cross_entropy(model(batch.features[[row]]), batch.labels[[row]]).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.parametrize(
    "model",
    [
        *("logistic", "mlp", "lenet", "vgg", "authors-mnist", "authors-acs"),
        *(f"{__name__}:{name}" for name in ("Recurrent", "mixing", "tied")),
    ],
)
def test_each_examples_gradient_is_that_of_a_backward_pass_on_it_alone(model):
    batch = records(5, side=18)
    turn = turn_on(batch, model=model)
    steps = PrivateSteps(Mechanism(0, 1, 1, 1, 1), turn, [], KEY)
    found = steps.gradients(batch)
    for row, only in enumerate(torch.eye(5)):
        wanted = gradient_alone(turn.model, batch, row)
        assert (
            torch.cat([each.sum(only) for each in found]) - wanted
        ).norm() < 1e-5 * wanted.norm()
        assert math.hypot(*(each.norms()[row] for each in found)) == pytest.approx(
            wanted.norm().item(), 1e-5
        )


def test_a_step_by_hand_clips_then_weighs_and_divides_by_the_expected_batch():
    batch = records(6)
    batch.features[0] = 0  # its gradient is short enough already
    turn = turn_on(batch, max_gradient_norm=1)
    turn.class_weights = np.array([0.5, 3])
    each = torch.stack([gradient_alone(turn.model, batch, row) for row in range(6)])
    factors = torch.tensor([0.5, 3])[batch.labels] / each.norm(dim=1).clamp(min=1)
    assert moved(turn, batch_size=4) == pytest.approx(factors @ each / 4, abs=1e-6)


INSTRUCTIONS = {
    "lipfed.margins": np.array([0, 3.0, 1, 0]),
    "gifair.scale": 1.0,  # which multiplies the noise too
    "fedminmax.weights": np.array([0.1, 1, 0.5, 4]),
    "fjord.cap": 1.0,
}
LARGEST_WEIGHT = {"fedminmax": 4, "fairfed": 110 * 70 / 160 / 20}


@pytest.mark.parametrize("method", sorted(PRIVATE_METHODS))
def test_one_record_moves_a_steps_sum_by_no_more_than_the_noise_allows_for(method):
    labels = 3 if method == "fedntd" else 2

    def step(batch, noise=0.0):
        turn = turn_on(batch, labels, INSTRUCTIONS, method=method, model="mlp")
        return moved(turn, [part(turn) for part in load_parts(method)], noise)

    batch, bound = records(9, labels), 0.5 * LARGEST_WEIGHT.get(method, 1)
    without, changes = step(batch), []
    assert (step(batch, noise=2) - without).std() == pytest.approx(2 * bound, rel=0.03)
    for group, scale in ((0, 30), (0, -30), (3, 30), (3, -30), (1, 1e25), (2, math.nan)):
        extra = scale * batch.features[:1], torch.tensor([group // 2]), torch.tensor([group])
        changes.append(
            (step(Batch(*map(torch.cat, zip(extra, batch, strict=True)))) - without).norm()
        )
    assert max(changes[:4]).item() == pytest.approx(bound, rel=1e-4) and sum(changes[4:]) < 1e-5


def test_batches_are_poisson_samples_and_an_empty_one_still_takes_its_noise():
    turn = turn_on(batch := records(40))
    steps = PrivateSteps(Mechanism(1, 0.25, 10, 600, 1), turn, [], KEY)
    firsts = batch.features[:, 0, 0, 0]
    taken = np.array([np.isin(firsts, each.features[:, 0, 0, 0]) for each in steps.batches()])
    assert taken.mean(axis=0) == pytest.approx(0.25, abs=0.07)
    assert taken.sum(axis=1).var() == pytest.approx(40 * 0.25 * 0.75, rel=0.2)

    assert not moved(turn, rate=1e-9, steps=4).any() and turn.steps == 4
    wide = turn_on(records(3), model="mlp")
    assert moved(wide, noise=1, rate=1e-9, steps=4).std() == pytest.approx(0.5 * 2, rel=0.03)


def test_the_noise_is_normal_and_follows_from_the_key_alone():
    noise = SecretStream(KEY).normal(200_001, 1).numpy()
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert (SecretStream(KEY).normal(200_001, 1).numpy() == noise).all()
    assert abs(np.corrcoef(noise[:100_000] ** 2, noise[-100_000:] ** 2)[0, 1]) < 0.01
    assert abs(np.corrcoef(noise, SecretStream(bytes(32)).normal(200_001, 1))[0, 1]) < 0.01


@pytest.mark.parametrize("epsilon", [3, 40])
def test_without_sampling_the_noise_buys_what_the_exact_gaussian_formula_says(epsilon):
    """Balle and Wang (2018): 16 steps with the multiplier s are one with s / 4."""

    def delta_at(multiplier):
        half, shift = 2 / multiplier, epsilon * multiplier / 4
        return stats.norm.cdf(half - shift) - math.exp(epsilon) * stats.norm.cdf(-half - shift)

    found = noise_multiplier(epsilon, 1e-5, 1.0, 16)
    assert delta_at(found) <= 1e-5 < delta_at(0.93 * found)


def test_the_accountant_gets_all_rounds_and_a_delta_well_under_one_over_the_size(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "lipfed_flwr.privacy.accounting.noise_multiplier", lambda *each: asked.append(each)
    )
    settings = resolve_settings(PRIVATE | {"rounds": 7, "local_epochs": 2, "batch_size": 100})
    for size, steps in ((250, None), (40, None), (10**6, 5)):
        mechanism_for(settings, size, steps)
    mechanism_for(settings.changed(dp_delta=1e-3), 10**6, 5)
    wanted = [(3, 1e-5, 0.4, 42), (3, 1e-5, 1, 14), (3, 1e-7, 1e-4, 35), (3, 1e-3, 1e-4, 35)]
    assert np.array(asked) == pytest.approx(np.array(wanted), rel=1e-9)


@pytest.mark.parametrize("model", [nn.BatchNorm1d(2), Counting(), nn.Embedding(9, 2, max_norm=5)])
def test_a_model_that_keeps_statistics_is_refused(model):
    with pytest.raises(InputError, match="dp-model-epsilon"):
        check_model(model, "mine", (2,))


def test_a_weight_that_follows_from_the_features_is_an_error():
    class ByBrightness(Method):
        def example_weights(self, batch):
            return batch.features.flatten(1).mean(dim=1).exp()

    turn = turn_on(records(4))
    with pytest.raises(RunError, match="example_weights"):
        moved(turn, [ByBrightness(turn)])
