"""The exported script prints what `lipfed predict` prints."""

import csv
import io
import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from made_up import clip_folders, image_list, notes, patients, picture
from PIL import Image
from support import CHECKOUT, command, contents
from torch import nn

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.api.export import graph
from lipfed_flwr.api.export.script import logits_of, open_model
from lipfed_flwr.api.results import load_model
from lipfed_flwr.cli import main
from lipfed_flwr.training import networks
from lipfed_flwr.training.kernels import fused

pytestmark = [pytest.mark.usefixtures("no_engine", "no_reports"), pytest.mark.timeout(120)]
FORMATS = CHECKOUT / "tests/formats"
SCHEMA = """
labels = ["ill", "well"]
[columns]
age = { type = "number", range = [0, 100] }
dose = { type = "number", range = [0, 4], missing = true, unit = "mg" }
seen = { type = "date", mean = 19900, std = 100 }
sex = { type = "category", values = ["F", "M", ""], shares = [0.5, 0.49, 0.01] }
ward = { type = "category", values = ["a", "Süd", "1", "none", ""] }
[spellings]
sex = { Female = "F" }
site = { Nord = "North" }
"""
HEADER = "site,age,dose,seen,sex,ward\n"
ROWS = "North,50,1.5,2024-03-01,F,a\nSüd,61,,2024-05-06,M,1\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A run whose sites have weights, offsets and a threshold, and its export."""
    root = tmp_path_factory.mktemp("exported")
    patients(120).assign(dose=lambda t: t["dose"] / 900).to_csv(root / "p.csv", index=False)
    (root / "schema.toml").write_text(SCHEMA, "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lipfed_flwr.reporting.report.write_report", lambda result: None)
        run = lipfed_flwr.run(
            dataset="table", data=root / "p.csv", label="outcome", client_column="site", rounds=2,
            schema_file=root / "schema.toml", missing_values="-999,ward=BİLİNMİYOR", model="mlp",
            method="site_parts:Finish", threshold=0.45, positive="ill", engine="local",
            out=root / "run", quiet=True,
        )  # fmt: skip
    return run.path, lipfed_flwr.export(run, out=root / "model", quiet=True)


def script(folder, *words):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(folder).absolute())
        return runpy.run_path(str(Path(folder, "predict.py")))["main"]([*map(str, words)])


def assert_same(found, expected):
    found, expected = (list(csv.reader(io.StringIO(text))) for text in (found, expected))
    assert found[0] == expected[0] and len(found) == len(expected) > 1
    cut = expected[0].index("prediction") + 1
    assert [row[:cut] for row in found] == [row[:cut] for row in expected]
    numbers = [np.array([row[cut:] for row in rows[1:]], float) for rows in (found, expected)]
    assert np.allclose(*numbers, rtol=0, atol=3e-6)


@pytest.fixture
def agree(capsys):
    """Return a function that compares the two programs, and returns the script's warnings."""

    def check(run, folder, *words):
        capsys.readouterr()
        assert main(["predict", str(run), *map(str, words)]) == 0
        expected, status, found = capsys.readouterr(), script(folder, *words), capsys.readouterr()
        assert status == 0, found.err
        assert_same(found.out, expected.out)
        return found.err

    return check


def write(text, name="new.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def test_it_needs_neither_pytorch_nor_the_package(exported, capsys):
    patients(300, seed=1).assign(dose=1.25).to_csv("new.csv", index=False)
    blocked = [
        "torch",
        "lipfed_flwr",
        "flwr",
        "scipy",
        "onnx",
        "filelock",
        "tomli_w",
        "platformdirs",
    ]
    blocked += ["safetensors", "rich", "lazy_loader"]
    code = f"import sys, runpy; sys.modules |= dict.fromkeys({blocked}); del sys.argv[0]; "
    code += "sys.path[0] = 'moved'; runpy.run_path(sys.argv[0], run_name='__main__')"
    moved = shutil.copytree(exported[1], "moved")
    done = command(sys.executable, "-c", code, f"{moved}/predict.py", "new.csv", cwd=".")
    assert main(["predict", str(exported[0]), "new.csv"]) == 0 == done.returncode, done.stderr
    assert_same(done.stdout, capsys.readouterr().out)
    assert ",ill," in done.stdout and ",well," in done.stdout
    assert str(CHECKOUT).encode() not in b"".join(contents(exported[1]).values())


def test_sites_come_from_the_flag_the_column_or_the_files_name(exported, agree):
    rows = patients(40, seed=2).assign(dose=1, ward="a", prediction="=1+1")
    rows["site"] = rows["site"].replace({"North": " nord", "Süd": "NA"})
    rows.to_csv("new.csv", index=False)
    assert "no model for the site NA" in agree(*exported, "new.csv", "--keep", "AGE,prediction")
    assert "Warning" not in agree(*exported, "new.csv", "--site", "west end")
    for name, warning in (("north.csv", ""), ("other.csv", "names no site")):
        rows.drop(columns="site").to_csv(name, index=False)
        assert warning in (said := agree(*exported, name)) and ("Warning" in said) == bool(warning)


UNTIDY = {
    "title and a repeated header": "Export of May\n" + HEADER + ROWS + HEADER + ROWS,
    "decimal commas in Windows-1252": (HEADER + ROWS)
    .replace(",", ";")
    .replace(".", ",")
    .encode("cp1252"),
    "UTF-16": (HEADER + ROWS).encode("utf-16"),
    "units, bounds and dates": HEADER + "North,50,<1.5 mg,31/01/2024,female,a\nNord,7,2 mg,,F,1.0",
    "missing": HEADER + "North,-999.0,n/a,unknown,?,BİLİNMİYOR\n,none,.,NaT,#N/A,none",
}


@pytest.mark.parametrize("name", UNTIDY)
def test_it_reads_untidy_files(exported, agree, name):
    agree(*exported, write(UNTIDY[name]), "--keep", "ward")


def test_it_reads_workbooks_and_parquet(exported, agree):
    rows = patients(30).assign(dose=1.234)
    rows.to_excel("new.xlsx", index=False)
    rows.to_parquet("new.parquet")
    for name in ("new.xlsx", "new.parquet"):
        agree(*exported, name, "--keep", "dose")


@pytest.mark.parametrize("text", ["", HEADER, "age\n5", HEADER + "North,5,5 g,,F,a"])
def test_it_refuses_what_the_command_refuses(exported, capsys, text):
    assert main(["predict", str(exported[0]), write(text)]) == 2
    expected = capsys.readouterr()
    assert script(exported[1], "new.csv") == 2 and capsys.readouterr() == expected


def test_flags_describe_a_file_that_is_saved_differently(exported, agree):
    rows = "Süd;61;1,234;2024-05-06;M;1".encode("cp1252")
    flags = ["--columns", f"{HEADER.strip()},outcome", "--decimal", "comma", "--encoding", "cp1252"]
    agree(*exported, write(rows), *flags)


def export_without_converting(run, monkeypatch):
    """Export a run with PyTorch in place of ONNX Runtime, which spares seconds where reading is the point."""
    monkeypatch.setattr("lipfed_flwr.api.export.folder.to_onnx", lambda *_: (b"", 0))
    model, folder = load_model(run).model, lipfed_flwr.export(run, out="model")

    class Session:
        def __init__(self, *_, **__):
            self.name = "features"

        def get_inputs(self):
            return [self]

        def run(self, _, inputs):
            return [model(torch.tensor(inputs["features"])).detach()]

    monkeypatch.setattr("onnxruntime.InferenceSession", Session)
    return folder


def test_all_kinds_of_image(agree, monkeypatch):
    folder = export_without_converting(run := FORMATS / "1-images/run", monkeypatch)
    assert "broken" in agree(run, folder, odd_images())


def odd_images():
    (folder := Path("odd/more")).mkdir(parents=True)
    (exif := Image.Exif())[0x0112] = 6
    picture("up", 0, (300, 200)).save(folder / "turned.JPG", exif=exif)
    picture("up", 1, mode="CMYK").save(folder / "print.jpg")
    picture("up", 2, mode="P").save(folder / "palette.gif", transparency=3)
    (clear := picture("down", 3, mode="RGBA")).putalpha(picture("up", 4, mode="L"))
    clear.save(folder / "clear.png")
    grey = np.asarray(picture("up", 5, mode="L"))
    Image.fromarray(grey.astype(np.uint16) * 9).save(folder / "deep.png")
    Image.fromarray(grey.astype(np.float32) / 255).save(folder / "float.tif")
    for name in ("broken.png", "notes.txt", ".hidden.png"):
        (folder / name).write_text("no image")
    return folder.parent


def test_images_of_sites_that_trained_alone(tmp_path, agree, capsys):
    listed = image_list(tmp_path)
    settings = {"model": "lenet", "image_size": 16, "pixel_range": "100,2000", "rounds": 1}
    lipfed_flwr.run(dataset="images", data="scans", method="local", out="run", **settings)
    assert main(["export", "run", "--out", "model"]) == 0
    for source in ("scans", "scans/lab", "scans/lab/up/0.png"):
        assert agree("run", "model", source) == ""
    agree("run", "model", odd_images(), "--site", "lab")
    flags = ["--path-column", "file", "--keep", "file,patient"]
    agree("run", "model", shutil.copy(listed, "clinic.csv"), *flags)
    assert script("model", "odd") == 2 and "no global model" in capsys.readouterr().err


def test_texts_and_clips(tmp_path, agree):
    notes(40).to_csv("notes.csv", index=False)
    clip_folders(tmp_path / "clips")
    text = {"label": "outcome", "client_column": "site", "text_column": "note", "local_steps": 2}
    for data, own in {"notes.csv": text, "clips": {"model": "logistic"}}.items():
        run = lipfed_flwr.run(data=data, **own, rounds=1, data_dir="cache", quiet=True)
        agree(run.path, lipfed_flwr.export(run, out=f"model-{data}", quiet=True), data)


def test_a_nodes_own_file(agree, capsys):
    lipfed_flwr.export(file := FORMATS / "1-site-models/site-model.safetensors", out="model")
    agree(file, "model", write("age\n30\n60\n75"))
    assert script("model", write("age,site\n30,East")) == 2
    assert "no model for the site East" in capsys.readouterr().err


def test_a_deployed_run_points_to_the_nodes(tmp_path, agree, monkeypatch, capsys):
    run = shutil.copytree(FORMATS / "1-site-models/run", tmp_path / "run")
    summary = json.loads((run / "summary.json").read_bytes()) | {"deployed": True}
    (run / "summary.json").write_text(json.dumps(summary))
    folder = export_without_converting(run, monkeypatch)
    assert json.loads((folder / "model.json").read_bytes())["sites"] == {}
    assert "global model alone" in capsys.readouterr().out
    assert "North is at its node" in agree(run, folder, write("age,site\n30,North"))


def test_convolutions_export_while_the_c_kernel_is_on(monkeypatch):
    monkeypatch.setattr(fused, "_enabled", True)
    model, images = networks.vgg((1, 9, 9), 3).eval(), torch.rand(5, 1, 9, 9)
    session = open_model(graph.to_onnx([model], (1, 9, 9))[0])
    assert np.allclose(logits_of(session, 0, images.numpy()), model(images).detach(), atol=1e-5)


class Branching(nn.Linear):
    def forward(self, features):
        return super().forward(features if features.sum() > 0 else -features)


class Counting(nn.Linear):
    calls = 0

    def forward(self, features):
        Counting.calls += 1
        return super().forward(features) * Counting.calls


@pytest.mark.parametrize(
    ("kind", "complaint"), [(Branching, "branch"), (Counting, "other results")]
)
def test_a_model_that_onnx_cannot_follow_is_refused(kind, complaint, capfd):
    with pytest.raises(InputError, match=f"cannot be exported.*{complaint}"):
        graph.to_onnx([kind(2, 2).eval()], (2,))
    assert capfd.readouterr() == ("", "")


def test_nothing_is_overwritten_and_a_missing_library_is_named(exported, monkeypatch):
    before = contents(exported[1])
    for out in (exported[1], exported[1] / "model.json"):
        with pytest.raises(InputError, match="in use"):
            lipfed_flwr.export(exported[0], out=out)
    assert contents(exported[1]) == before
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"needs onnxscript.*pip install 'onnx>="):
        lipfed_flwr.export(exported[0], out="model")
    assert not Path("model").exists()


def test_an_export_that_was_cut_short_can_run_again(exported, monkeypatch):
    monkeypatch.setattr("lipfed_flwr.api.export.folder.to_onnx", lambda *_: (b"", 0))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("lipfed_flwr.api.export.folder.carried_files", lambda *_: {"a": None})
        lipfed_flwr.export(exported[0], out="model")
    folder = lipfed_flwr.export(exported[0], out="model")
    assert {p.name for p in folder.iterdir()} == {p.name for p in exported[1].iterdir()}
