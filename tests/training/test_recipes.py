"""`optimizer`, `schedule` and `augment`."""

import copy

import numpy as np
import pytest
import torch
from support import TINY, distance, final_model, model_bytes, same_bits
from test_training import KeepBatches, make_turn
from torch.nn.functional import cross_entropy

import lipfed_flwr
from lipfed_flwr import FedAvg, InputError, Method
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.methods.lipfed.method import training_mode_losses
from lipfed_flwr.storage.settings_file import given_settings
from lipfed_flwr.training import augmentation
from lipfed_flwr.training.loop import Loop
from lipfed_flwr.training.weights import get_weights

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "small_sample")
RATES = []


class Watch(FedAvg):
    def aggregate(self, updates):
        RATES.append(("server", self.settings.learning_rate))
        return super().aggregate(updates)


class Watched(Method):
    server_rule = Watch

    def after_training(self):
        RATES.append(("turn", self.turn.settings.learning_rate))

    @classmethod
    def close(cls, closing):
        closing.ask("look")

    def closing_step(self, step):
        RATES.append(("closing", self.turn.settings.learning_rate))
        return {}


@pytest.mark.parametrize(("name", "decays"), [("Adam", False), ("AdamW", False), ("Adam", True)])
def test_adam_and_the_decay_of_finishing_equal_pytorchs_own(name, decays):
    own = {"momentum": 0.8, "weight_decay": 0.5, "max_gradient_norm": 0, "batch_size": 4}
    turn = make_turn(model="logistic", optimizer=name.lower(), **own)
    model, hook = copy.deepcopy(turn.model), KeepBatches(turn)
    turn.planned_steps, turn.fades_over = 6, 6 if decays else np.inf
    Loop(turn, [hook]).train()

    optimiser = getattr(torch.optim, name)(model.parameters(), 0.01, (0.8, 0.999), weight_decay=0.5)
    for step, (features, labels, _) in enumerate(hook.batches):
        optimiser.param_groups[0]["lr"] = 0.01 * (1 - decays * step / 6)
        optimiser.zero_grad()
        cross_entropy(model(features), labels).backward()
        optimiser.step()
    assert distance(get_weights(model), get_weights(turn.model)) < 1e-6


def test_defaults_follow_the_optimizer_and_the_model(table, tmp_path):
    def rate(**given):
        return resolve_settings({"optimizer": "adam"} | given).learning_rate

    timm = {"dataset": "images", "model": "timm:resnet18"}
    assert [rate(), rate(**table), rate(**timm)] == [0.001, 0.01, 0.0001]
    assert [rate(**timm, freeze_backbone=on) for on in ("true", "false")] == [0.01, 0.0001]
    assert resolve_settings(timm).image_size == 224
    # A run's own file: a default follows a new optimizer, and a chosen value stays.
    lipfed_flwr.run(**table, out="sgd")
    lipfed_flwr.run(**table, out="adam", optimizer="adam", learning_rate=0.05)
    assert rate(**given_settings("sgd/settings.toml", {"optimizer": "adam"})) == 0.01
    assert rate(**given_settings("adam/settings.toml", {})) == 0.05


@pytest.mark.parametrize("method", ["scaffold", "qfedavg+lipfed", "gifair"])
def test_methods_that_need_sgd_say_so(method, table, tmp_path):
    with pytest.raises(InputError, match="holds for SGD alone"):
        lipfed_flwr.run(**table, method=method, optimizer="adamw", out="run")
    assert not (tmp_path / "run").exists()


def test_the_cosine_reaches_methods_and_rules_but_not_closing_steps(table):
    RATES.clear()
    settings = table | {"rounds": 3, "learning_rate": 0.4, "schedule": "cosine"}
    lipfed_flwr.run(**settings, method=Watched, out="run")
    seen = {who: sorted({r for w, r in RATES if w == who}) for who, _ in RATES}
    assert seen["turn"] == seen["server"] == pytest.approx([0.1, 0.3, 0.4])
    assert seen["closing"] == [0.4]
    with pytest.raises(InputError, match="cosine schedule spans the first number"):
        lipfed_flwr.run(resume="run", rounds=4)


def test_two_cosine_rounds_are_a_round_at_the_rate_and_one_at_half(table, tmp_path):
    settings = table | {"method": "fedavg", "batch_size": 1000, "server_momentum": 0}
    cosine = lipfed_flwr.run(**settings, schedule="cosine", learning_rate=0.4)
    first = lipfed_flwr.run(**settings | {"rounds": 1}, learning_rate=0.4)
    second = lipfed_flwr.run(**settings | {"rounds": 1}, learning_rate=0.2, start_from=first.path)
    assert distance(get_weights(cosine.model), get_weights(second.model)) < 1e-6
    assert model_bytes(first.path) != model_bytes(second.path)


def test_each_augmentation_does_what_it_says():
    images, random = torch.rand(200, 3, 16, 24), np.random.default_rng(0)
    flipped = augmentation.flip(images, random)
    is_flipped = (flipped == images.flip(3)).flatten(1).all(1)
    assert 70 < is_flipped.sum() < 130 and torch.equal(flipped[~is_flipped], images[~is_flipped])

    padded = torch.nn.functional.pad(images, (3, 3, 2, 2), mode="replicate")
    shifted, moves = (
        augmentation.shift(images, random),
        [(y, x) for y in range(5) for x in range(7)],
    )
    fits = torch.stack(
        [(padded[..., y : y + 16, x : x + 24] == shifted).flatten(1).all(1) for y, x in moves]
    )
    assert (fits.sum(0) == 1).all() and fits.any(1).sum() > 30

    ratios = augmentation.colour(torch.full((200, 3, 2, 2), 0.5), random) / 0.5
    assert 0.72 <= ratios.min() < 0.8 and 1.2 < ratios.max() <= 1.32


def test_augmentation_repeats_and_touches_only_training(tmp_path):
    def model(**own):
        return final_model(tmp_path / "run", **TINY | {"rounds": 1, "method": "fedavg"} | own)

    assert same_bits(model(augment="flip,colour,shift"), model(augment=["shift", "colour", "flip"]))
    assert not same_bits(model(augment="flip"), model(augment="none"))

    # LipFed's barrier sees augmented losses, so it must know how much harder those are.
    turn = make_turn(model="mlp", augment="shift")
    plain, seen = turn.received_model_losses(), training_mode_losses(turn)
    assert (plain.measured == seen.measured).all() and (plain.loss_sum != seen.loss_sum).all()
    assert (plain.loss_sum == make_turn(model="mlp").received_model_losses().loss_sum).all()


def test_a_bad_augment_is_refused(table):
    with pytest.raises(InputError, match="flip, shift and colour"):
        lipfed_flwr.run(augment="rotate")
    with pytest.raises(InputError, match="augment changes images"):
        lipfed_flwr.run(**table, augment="flip")
