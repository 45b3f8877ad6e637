"""`profile = authors`: its defaults, noise, models and averaging."""

import numpy as np
import pytest
import torch
from support import QUIET, TINY, plan_for

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.storage.settings_file import given_settings
from lipfed_flwr.training import networks

pytestmark = pytest.mark.usefixtures("small_sample", "no_reports")


def test_it_sets_defaults_that_a_user_can_override():
    faces = resolve_settings({"profile": "authors", "dataset": "utkface", "noise_fresh": False})
    assert (faces.model, faces.image_size) == ("authors-utkface", 32)
    assert (faces.noise_clip, faces.noise_fresh, faces.momentum) == (True, False, 0.9)
    with pytest.raises(InputError, match="profile does not apply to the dataset images"):
        resolve_settings({"profile": "authors", "dataset": "images"})


@pytest.mark.parametrize(
    ("settings", "is_fresh"),
    [({"profile": "authors"}, True), ({"noise_fresh": True, "noise_clip": True}, False)],
)
def test_only_the_profile_draws_test_noise_afresh_and_keeps_8_bits(settings, is_fresh):
    data = open_data(resolve_settings(settings), QUIET)
    examples, rows = data.examples(data.task(), 4, "evaluate"), np.arange(100)
    first, again, second = (examples.tensor(rows, epoch) for epoch in (1, 1, 2))
    assert torch.equal(first, again) and torch.equal(first, second) != is_fresh
    assert (len(first.unique()) == 256) == is_fresh
    # Nearly all the corners are black, and noise of 1.5 takes half of them below 0 and a quarter above 1.
    corners = first[..., :3, :3]
    assert [(corners == end).float().mean() for end in (0, 1)] == pytest.approx(
        [0.5, 0.25], abs=0.05
    )
    drawn_ahead = torch.cat([b.features for b in examples.in_order(10, rows, epoch=1)])
    assert torch.equal(
        drawn_ahead, torch.cat([examples.tensor(r, 1) for r in rows.reshape(10, 10)])
    )


def test_each_scoring_has_its_own_noise_however_often_the_model_is_scored(tmp_path):
    # A model that stops changing shows the noise alone.
    settings = TINY | {"profile": "authors", "model": "mlp", "learning_rate": 1e-30}
    often, once = (
        lipfed_flwr.run(out=tmp_path / str(n), evaluate_every=n, **settings) for n in (1, 3)
    )
    assert often.tpr.equals(once.tpr) and often.rounds["accuracy"].nunique() == 3


def test_a_runs_settings_follow_a_new_profile(tmp_path):
    lipfed_flwr.run(out=tmp_path, rounds=1, local_epochs=1, num_clients=2)
    changed = resolve_settings(given_settings(tmp_path / "settings.toml", {"profile": "authors"}))
    assert (changed.model, changed.noise_clip, changed.noise_fresh) == ("authors-mnist", True, True)


def test_clients_count_the_same():
    sizes = np.array([[10] * 10, [20] * 10, [60] * 10])
    assert plan_for(**TINY, profile="authors").setup(sizes).sizes.tolist() == [300] * 3
    assert plan_for(**TINY).setup(sizes).sizes.tolist() == [100, 200, 600]


@pytest.mark.parametrize(
    ("model", "shape", "count"),
    [
        (networks.authors_mnist, (1, 28, 28), 520 + 25_050 + 400_500 + 5_010),
        (networks.authors_fashion_mnist, (1, 28, 28), 100 + 1_820 + 125_568 + 1_290),
        (networks.authors_utkface, (3, 32, 32), 11_173_962),  # the usual ResNet-18 for CIFAR-10
        (networks.authors_acs, (5,), 192 + 1_056 + 1_056 + 330),
    ],
)
def test_the_models_have_the_described_sizes(model, shape, count):
    assert sum(parameter.numel() for parameter in model(shape, 10).parameters()) == count


def test_crops_lie_anywhere_in_training_and_in_the_centre_otherwise():
    crop, image = networks.CropAndFlip(4), torch.arange(36.0).view(6, 6)
    windows = [image[y : y + 2, x : x + 2] for y in range(5) for x in range(5)]
    expected = {tuple(w.flatten().tolist()) for each in windows for w in (each, each.flip(1))}
    torch.manual_seed(0)
    assert set(map(tuple, crop(image.expand(999, 1, 6, 6)).flatten(1).tolist())) == expected
    assert torch.equal(crop.eval()(image[None, None])[0, 0], image[2:4, 2:4])
