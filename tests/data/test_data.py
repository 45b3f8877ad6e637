import gzip
import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import QUIET, examples
from torchvision.datasets import MNIST

from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.data.datasets.sample import SAMPLE_FILE
from lipfed_flwr.data.images import examples as images
from lipfed_flwr.data.images.examples import Shift
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.partition import dealt, dirichlet_split, hold_out
from lipfed_flwr.data.views import Joined, Subset

LABELS = np.repeat(np.arange(4), [200, 90, 55, 31])


def pixels(examples, epoch=None):
    return examples.tensor(np.arange(len(examples)), epoch)


@given(st.integers(1, 31), st.integers(0, 99))
def test_an_equal_split_deals_every_label_evenly(clients, seed):
    shares = dealt(LABELS, clients, np.random.default_rng(seed))
    assert sorted(np.concatenate(shares)) == list(range(len(LABELS)))
    per_label = np.array([np.bincount(LABELS[rows]) for rows in shares])
    assert np.ptp(per_label, axis=0).max() <= 1


@given(st.integers(1, 37), st.sampled_from([0.001, 0.1, 1, 100]), st.integers(0, 99))
def test_a_dirichlet_split_starves_no_client(clients, alpha, seed):
    shares = dirichlet_split(LABELS, clients, alpha, np.random.default_rng(seed), 10)
    assert sorted(np.concatenate(shares)) == list(range(len(LABELS)))
    assert min(map(len, shares)) >= 10


def test_a_small_alpha_gives_more_uneven_labels():
    def largest_share(alpha):
        shares = dirichlet_split(LABELS, 4, alpha, np.random.default_rng(0), 10)
        per_label = np.array([np.bincount(LABELS[rows], minlength=4) for rows in shares])
        return (per_label.max(axis=0) / per_label.sum(axis=0)).mean()

    assert largest_share(0.01) > 0.7 > 0.4 > largest_share(1000)


def test_holding_out_is_stratified():
    kept, held = hold_out(LABELS, 0.2, np.random.default_rng(0))
    assert not set(kept) & set(held)
    assert np.abs(np.bincount(LABELS[held]) - np.bincount(LABELS) / 5).max() < 1
    assert [len(part) for part in hold_out(np.zeros(3, int), 0.2, np.random.default_rng(0))] == [
        2,
        1,
    ]


def test_the_sample_is_small_and_credited():
    assert SAMPLE_FILE.stat().st_size < 3_000_000
    assert "LeCun" in SAMPLE_FILE.read_text()[:300]


def test_the_sample_is_real_mnist(real_data):
    mnist = MNIST(real_data("MNIST").parent, train=False)
    ours = examples(0, "evaluate", noise_std=0)
    assert torch.equal(pixels(ours)[700:800, 0], mnist.data[mnist.targets == 7][:100] / 255)


@pytest.mark.parametrize("dataset", ["mnist", "fashion-mnist"])
def test_the_real_sets_are_dealt_as_in_table_2(dataset, real_data):
    real_data("MNIST" if dataset == "mnist" else "FashionMNIST")
    sizes = [len(examples(9, split, dataset=dataset)) for split in ("train", "evaluate")]
    assert sizes == [6000, 10_000]


def test_noise_is_cycled_unclipped_and_each_clients_own():
    clean = pixels(examples(0, "evaluate", noise_std=0))
    noise = [pixels(examples(client, "evaluate")) - clean for client in (0, 4, 5)]
    assert [float(n.std()) for n in noise] == pytest.approx([0.4, 1.5, 0.4], rel=0.01)
    assert abs(float((noise[0] * noise[2]).mean())) < 0.001
    clipped = pixels(examples(4, "evaluate", noise_clip=True))
    assert (clipped.min(), clipped.max()) == (0, 1)


def shifted(image, **settings):
    shift = Shift.of(resolve_settings({"noise_std": 0} | settings), client=3, split="train")
    return shift.apply(np.array([[image]], dtype=np.uint8))[0, 0]


def test_blur_contrast_and_resolution_by_hand():
    dot = np.zeros((15, 15))
    dot[7, 7] = 255
    squares = (np.arange(15) - 7) ** 2
    gaussian = np.exp(-(squares[:, None] + squares) / 2) / (2 * np.pi)
    assert shifted(dot, blur_std="0,1") == pytest.approx(gaussian, abs=1e-5)
    stripes = [[0, 255, 255, 255]] * 4
    assert shifted(stripes, contrast="1,0.5")[0] == pytest.approx([0.375, 0.875, 0.875, 0.875])
    assert shifted(stripes, resolution="1,0.5")[0] == pytest.approx([0.5, 0.625, 0.875, 1])
    assert shifted(stripes, resolution="0.5,0.5,0.5,1")[0].tolist() == [0, 1, 1, 1]


def test_an_image_is_shifted_alike_alone_and_in_a_batch(monkeypatch):
    camera = {"noise_std": 0, "blur_std": 1.5, "contrast": 0.4, "resolution": 0.3}
    together = pixels(examples(0, "evaluate", **camera))[:20]
    monkeypatch.setattr(images, "_MAX_BYTES_IN_MEMORY", 0)
    alone = examples(0, "evaluate", **camera).tensor(np.arange(20), None)
    assert torch.allclose(alone, together, atol=1e-6)


@pytest.mark.parametrize("in_memory", [True, False])
def test_noise_is_drawn_once_unless_fresh(in_memory, monkeypatch):
    if not in_memory:
        monkeypatch.setattr(images, "_MAX_BYTES_IN_MEMORY", 0)
    fixed, fresh = examples(0, "train"), examples(0, "train", noise_fresh=True)
    assert torch.equal(pixels(fixed, 0), pixels(fixed, 1))
    assert torch.equal(fixed.tensor(np.array([7, 3]), 0), pixels(fixed)[[7, 3]])
    assert not torch.equal(pixels(fresh, 0), pixels(fresh, 1))
    assert torch.equal(pixels(fresh, 1), pixels(fresh, 1))


def test_validation_comes_from_the_training_images_and_is_not_trained_on():
    def images_of(split, **settings):
        found = pixels(examples(0, split, num_clients=1, noise_std=0, **settings))
        return {image.numpy().tobytes() for image in found}

    train, held = (images_of(split, evaluate_on="validation") for split in ("train", "evaluate"))
    assert not train & held
    assert train | held == images_of("train")


def test_views_give_the_same_rows_as_arrays_and_as_aligned_tensors():
    parts = [examples(client, "train") for client in (0, 1)]
    rows = np.array([700, 3, 601, 599])
    view = Subset(Joined(parts), rows)
    expected = torch.cat([pixels(part) for part in parts])[rows]
    features, batch = view.features(np.arange(4), None), view.batch(np.arange(4))
    assert features.dtype == np.float32 and np.array_equal(features, expected)
    assert torch.equal(batch.features, expected) and pixels(parts[0]).data_ptr() % 64 == 0


def idx_archive(array):
    header = bytes([0, 0, 8, array.ndim]) + b"".join(n.to_bytes(4) for n in array.shape)
    return gzip.compress(header + array.astype(np.uint8).tobytes())


@pytest.fixture
def mirror(server, monkeypatch):
    pictures = np.random.default_rng(0).integers(256, size=(200, 28, 28))
    for name, _ in MNIST.resources:
        server.files[name] = idx_archive(pictures if "images" in name else np.arange(200) % 10)
    sums = [(name, hashlib.md5(body).hexdigest()) for name, body in server.files.items()]
    monkeypatch.setattr(MNIST, "resources", sums)
    monkeypatch.setattr(MNIST, "mirrors", [server.url])
    return server


def open_mnist(folder):
    return open_data(resolve_settings({"dataset": "mnist", "data_dir": folder}), QUIET)


def test_a_download_goes_on_to_the_next_mirror(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", [f"{mirror.url}absent-", mirror.url])
    data = open_mnist(tmp_path)
    assert len(data.examples(data.task(), 0, "train")) == 20


def test_a_download_that_fails_leaves_no_bad_file_and_works_next_time(mirror, tmp_path):
    mirror.cut_after = 50_000
    with pytest.raises(
        InputError, match=r"(?s)put them in .*MNIST.raw.*train-images-idx3-ubyte.gz"
    ):
        open_mnist(tmp_path)
    assert not list(tmp_path.rglob("*ubyte*"))
    mirror.cut_after = None
    assert open_mnist(tmp_path).task().input_shape == (1, 28, 28)


def test_a_wrong_file_from_the_server_is_not_kept(mirror, tmp_path):
    mirror.files = dict.fromkeys(mirror.files, b"<html>Please log in</html>")
    with pytest.raises(InputError, match="damaged"):
        open_mnist(tmp_path)
    assert not list(tmp_path.rglob("*ubyte*"))


def test_archives_put_there_by_hand_need_no_network_and_damage_is_named(mirror, tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for name, body in mirror.files.items():
        (raw / name).write_bytes(body)
    (raw / name).write_bytes(body[:-1])
    with pytest.raises(InputError, match=name):
        open_mnist(tmp_path)
    (raw / name).write_bytes(body)
    open_mnist(tmp_path)
    assert mirror.starts == []
    unpacked = raw / "train-images-idx3-ubyte"
    unpacked.write_bytes(unpacked.read_bytes()[:5000])
    with pytest.raises(InputError, match="is damaged"):
        open_mnist(tmp_path)
