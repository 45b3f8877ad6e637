"""Users' images, and the two face data sets on made-up files in the same layout."""

import shutil

import numpy as np
import pytest
import torch
from made_up import image_folders, picture
from PIL import Image

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.data.datasets.fer2013 import EMOTIONS
from lipfed_flwr.data.images import examples as images
from lipfed_flwr.data.images import pictures
from lipfed_flwr.data.loading import open_data


@pytest.fixture
def load(tmp_path):
    def load(dataset, data=None, **settings):
        console = Console(lambda line: None)
        given = {"dataset": dataset, "data": data, "data_dir": tmp_path / "cache", "image_size": 8}
        opened = open_data(resolve_settings(given | settings), console)
        task = opened.task()
        parts = {
            split: [opened.examples(task, k, split) for k in range(len(task.clients))]
            for split in ("train", "evaluate")
        }
        batches = {split: [e.batch(np.arange(len(e))) for e in parts[split]] for split in parts}
        return task, batches, " ".join(console.warnings)

    return load


def as_set(batches):
    return {image.numpy().tobytes() for batch in batches for image in batch.features}


def test_an_untidy_folder_gives_the_clean_folders_examples(tmp_path, load):
    task, clean, warnings = load("images", image_folders(tmp_path / "clean"))
    assert (task.clients, task.labels, task.input_shape) == (
        ["clinic", "lab"],
        ["down", "up"],
        (3, 8, 8),
    )
    assert warnings == ""

    root = image_folders(tmp_path / "untidy")
    up = root / "clinic/up"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(up / "1.png").rotate(90, expand=True).save(up / "1.png", exif=exif)
    for name, kind in (("2", "BMP"), ("3", "TIFF")):
        Image.open(up / f"{name}.png").save(up / f"{name}.{kind}")
        (up / f"{name}.png").unlink()
    Image.open(up / "4.png").convert("RGBA").save(up / "4.png")
    (up / "broken.png").write_bytes((up / "5.png").read_bytes()[:200])
    for litter in (root / ".DS_Store", up / "Thumbs.db", up / "._5.png", up / "notes.docx"):
        litter.write_text("litter")
    (root / "lab/up").rename(root / "lab/ UP")
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}

    untidy_task, untidy, warnings = load("images", root)
    assert [label.lower() for label in untidy_task.labels] == task.labels
    for split in clean:
        for ours, theirs in zip(clean[split], untidy[split], strict=True):
            assert torch.equal(ours.features, theirs.features) and torch.equal(
                ours.labels, theirs.labels
            )
    assert "broken images: 1" in warnings and "known image format: 1" in warnings
    assert before == {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def scans(root, change, suffix="tif"):
    """Two sites with the same images of 12 bits, which `change(values, site)` turns into files."""
    for site in ("clinic", "lab"):
        for index in range(10):
            values = np.random.default_rng(index).integers(500, 1500, (8, 8)) + 2000 * (index % 2)
            (folder := root / site / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(change(values, site)).save(folder / f"{index}.{suffix}")
    return root


def with_hot_pixel(values, site):
    values[0, 0] = 60_000 if site == "lab" else 1000
    return values.astype(np.uint16)


@pytest.mark.parametrize(
    "change",
    [
        with_hot_pixel,
        lambda values, _: (values - 4000).astype(np.int32),
        lambda values, _: (values + 32_768).astype(np.uint16),
        lambda values, _: (values / 1e6).astype(np.float32),
    ],
    ids=["hot pixel", "negative", "offset", "small floats"],
)
def test_deep_images_share_one_scale_that_keeps_their_contrast(change, tmp_path, load):
    task, batches, warnings = load("images", scans(tmp_path / "data", change))
    low, high = task.pixel_range
    for site, train, held in zip(task.clients, *batches.values(), strict=True):
        files = (tmp_path / "data" / site).rglob("*.tif")
        expected = [
            (np.asarray(Image.open(file), float)[4, 4] - low) / (high - low) for file in files
        ]
        features, labels, _ = map(torch.cat, zip(train, held, strict=True))
        assert sorted(features[:, 0, 4, 4]) == pytest.approx(sorted(expected), abs=0.003)
        assert features[labels == 1].mean() - features[labels == 0].mean() > 0.45
    assert warnings == ""


def test_a_site_with_another_scale_stops_it(tmp_path, load):
    root = scans(tmp_path / "data", lambda v, site: (v * (16 if site == "lab" else 1)).astype("u2"))
    with pytest.raises(InputError, match="other-pixel-range:lab"):
        load("images", root)


def test_under_privacy_the_scale_is_a_setting(tmp_path, load):
    root = scans(tmp_path / "data", with_hot_pixel)
    with pytest.raises(InputError, match="Set pixel-range"):
        load("images", root, dp_epsilon=1)
    assert load("images", root, dp_epsilon=1, pixel_range="-5,5000")[0].pixel_range == (-5, 5000)


def test_predict_uses_the_runs_scale(tmp_path, capsys, no_charts):
    root = scans(tmp_path / "data", lambda values, _: (values - 4000).astype(np.int32))
    settings = {"dataset": "images", "data": root, "data_dir": tmp_path, "image_size": 8}
    settings |= {"engine": "local"}
    run = lipfed_flwr.run(**settings, model="logistic", learning_rate=0.1, out=tmp_path / "run")
    assert run.predict(root / "lab")["prediction"].tolist() == [*"aaaaabbbbb"]
    assert capsys.readouterr().err == ""
    with pytest.raises(InputError, match="other-pixel-range"):
        run.predict(scans(tmp_path / "new", with_hot_pixel))


def test_copies_stay_on_one_side_and_a_changed_file_is_decoded_again(tmp_path, load):
    root = image_folders(tmp_path / "data", mode="L")
    first = load("images", root)[1]
    for file in list(root.rglob("*.png")):
        file.with_name(f"copy of {file.name}").write_bytes(file.read_bytes())
    shutil.copytree(root / "clinic/down", root / "lab/down/from the clinic")
    picture("up", 999, mode="L").save(root / "lab/up/0.png")
    task, batches, _ = load("images", root)
    assert task.input_shape == (1, 8, 8)
    assert not as_set(batches["train"]) & as_set(batches["evaluate"])
    assert (
        len(
            as_set(batches["train"] + batches["evaluate"])
            - as_set(first["train"] + first["evaluate"])
        )
        == 1
    )
    assert len(list((tmp_path / "cache").rglob("pixels"))) == 1


def test_a_wrong_layout_and_a_huge_image_are_refused(tmp_path, load, monkeypatch):
    root = image_folders(tmp_path / "data")
    with pytest.raises(InputError, match="SITE/LABEL"):
        load("images", root / "lab")
    monkeypatch.setattr(pictures, "MAX_MEGAPIXELS", 0.0004)
    with pytest.raises(InputError, match=r"\.png has more than the limit"):
        load("images", root)


def test_images_read_from_disk_train_the_same_model_which_predicts(
    tmp_path, monkeypatch, no_engine
):
    root = image_folders(tmp_path / "data")
    (root / "tiny/up").mkdir(parents=True)
    for index in range(3):
        picture("up", 500 + index, mode="L").save(root / f"tiny/up/{index}.jpg")
    settings = {
        "dataset": "images",
        "data": root,
        "data_dir": tmp_path,
        "image_size": 8,
        "rounds": 3,
    }
    settings |= {"model": "logistic", "learning_rate": 0.1}
    run = lipfed_flwr.run(**settings, out=tmp_path / "a")
    monkeypatch.setattr(images, "_MAX_BYTES_IN_MEMORY", 0)
    lipfed_flwr.run(**settings, out=tmp_path / "b")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"}) == 1

    (tmp_path / "new").mkdir()
    picture("up", 7, (64, 40), "L").save(tmp_path / "new/a.jpg")
    (tmp_path / "new/b.jpg").write_text("broken")
    picture("down", 8).save(tmp_path / "new/c.webp")
    predicted = run.predict(tmp_path / "new")
    assert [file[-5:] for file in predicted["file"]] == ["a.jpg", ".webp"]
    assert predicted["prediction"].tolist() == ["up", "down"]


def test_fer2013_from_folders_equals_the_csv_and_test_images_are_not_trained_on(tmp_path, load):
    lines = ["emotion,pixels,Usage"]
    for part, usage, seeds in (
        ("train", "Training", (1, 2, 3, 9)),
        ("test", "PrivateTest", (8, 9)),
    ):
        for code, emotion in enumerate(
            ["angry", "disgust", "fear", "happy", "sad", "surprise", "neutral"]
        ):
            (tmp_path / "folders" / part / emotion).mkdir(parents=True)
            for seed in seeds:
                image = picture("up", 10 * code + seed, (48, 48), "L")
                image.save(tmp_path / "folders" / part / emotion / f"{seed}.png")
                lines.append(f"{code},{' '.join(map(str, np.asarray(image).ravel()))},{usage}")
    (tmp_path / "fer2013.csv").write_text("\n".join(lines))

    def labelled(data):
        task, batches, warnings = load("fer2013", data, num_clients=1)
        assert task.labels == EMOTIONS and "also in the test set: 7" in warnings
        assert not as_set(batches["train"]) & as_set(batches["evaluate"])
        return {
            (s, int(y), x.numpy().tobytes())
            for s in batches
            for x, y, _ in zip(*batches[s][0], strict=True)
        }

    assert labelled(tmp_path / "folders") == labelled(tmp_path / "fer2013.csv")

    (tmp_path / "kaggle").mkdir()
    swapped = ["{0},{2},{1}".format(*line.split(",")) for line in lines[1:]]
    text = "\n".join(["emotion, Usage, pixels", *swapped])
    (tmp_path / "kaggle/icml_face_data.csv").write_text(text)
    assert labelled(tmp_path / "kaggle") == labelled(tmp_path / "folders")


def test_utkface_takes_its_labels_and_groups_from_the_names(tmp_path, load):
    for index in range(40):
        name = f"{10 + index}_{index % 2}_{index % 5}_2017{index}.jpg.chip.jpg"
        picture("up" if index % 2 else "down", index // 4).save(tmp_path / name)
    picture("up", 0).save(tmp_path / "39_1_20170116174525125.jpg.chip.jpg")
    task, batches, warnings = load("utkface", tmp_path, num_clients=1, group_by="race,age:30")
    assert "not named AGE_GENDER_RACE_DATE: 1" in warnings
    assert not as_set(batches["train"]) & as_set(batches["evaluate"])
    features, labels, groups = map(
        torch.cat, zip(batches["train"][0], batches["evaluate"][0], strict=True)
    )
    assert torch.equal(features[:, 0, 0].mean(dim=1) > 0.5, labels == task.labels.index("female"))
    assert (groups == task.groups.index("female, race=Black, age=under 30")).sum() == 2  # 1 and 11


@pytest.mark.parametrize(
    ("dataset", "terms"), [("fer2013", "Kaggle"), ("utkface", "non-commercial")]
)
def test_missing_faces_say_where_to_get_them_and_where_to_put_them(dataset, terms, load):
    with pytest.raises(InputError, match=rf"{terms}.* Put .* in .*cache"):
        load(dataset)


def test_the_real_utkface_files(real_data, load):
    _, batches, warnings = load("utkface", real_data("UTKFace"), noise_std=0)
    assert sum(len(b.labels) for b in [*batches["train"], batches["evaluate"][0]]) == 9997
    assert not as_set(batches["train"]) & as_set(batches["evaluate"])
    assert "DATE: 3" in warnings
