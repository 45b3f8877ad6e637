"""A DataFrame as data, and predictions that keep columns or follow a list of images."""

import io
import tempfile

import numpy as np
import pandas as pd
import pytest
from made_up import image_list, patients
from support import contents, model_bytes

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.cli import main

pytestmark = pytest.mark.usefixtures("no_charts")
TABLE = {"dataset": "table", "label": "outcome", "client_column": "site", "id_column": "patient"}
TABLE |= {"method": "fedavg", "rounds": 2, "quiet": True}


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = patients().assign(patient=[f"secret-{n}" for n in range(240)])
    table.to_csv("p.csv", index=False)
    return table.astype({"ward": "category", "age": "Int16"}).set_axis(np.arange(240)[::-1] // 2)


def test_a_frame_gives_its_files_model_and_leaves_no_copy(frame, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    before = frame.copy()
    run = lipfed_flwr.run(data=frame, **TABLE)
    assert model_bytes(run.path) == model_bytes(lipfed_flwr.run(data="p.csv", **TABLE).path)
    assert not any(b"secret" in content for content in contents(run.path).values())
    assert frame.equals(before) and not contents(temporary)


def test_a_run_on_a_frame_resumes_with_that_frame_alone(frame):
    path = lipfed_flwr.run(data=frame, **TABLE).path
    with pytest.raises(InputError, match="DataFrame, which is not stored"):
        lipfed_flwr.run(resume=path, rounds=3)
    with pytest.raises(InputError, match=r"data was dataframe|data has changed"):
        lipfed_flwr.run(resume=path, rounds=3, data=frame.assign(age=frame["age"] + 1))
    lipfed_flwr.run(resume=path, rounds=3, data=frame.astype({"age": float}))
    assert model_bytes(path) == model_bytes(
        lipfed_flwr.run(data=frame, **TABLE | {"rounds": 3}).path
    )


def test_dry_run_and_compare_take_a_frame(frame, capsys):
    settings = {name: value for name, value in TABLE.items() if name not in ("method", "quiet")}
    lipfed_flwr.dry_run(data=frame, **settings)
    assert "Sites (3)" in capsys.readouterr().out
    path = lipfed_flwr.compare(data=frame, methods="fedavg", seeds=[0], **settings).path
    assert len(lipfed_flwr.compare(resume=path, data=frame, seeds=[0, 1]).runs) == 2
    with pytest.raises(InputError, match="does not apply to the dataset sample"):
        lipfed_flwr.run(dataset="sample", data=frame)


def test_keep_passes_columns_on_as_they_are(frame, capsys):
    run = lipfed_flwr.run(data=frame, **TABLE)
    new = frame[:3].assign(patient=["007", "NA", "1.50"], row=[1.5, 2, 3])
    kept = run.predict(new, keep=["Patient", "age"])
    assert kept[["patient", "age"]].equals(new[["patient", "age"]])
    assert kept.drop(columns=["patient", "age"]).equals(run.predict(new))

    new.to_parquet("new.parquet")
    capsys.readouterr()
    assert main(["predict", str(run.path), "new.parquet", "--keep", "patient,row"]) == 0
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype=str, keep_default_na=False)
    assert printed["patient"].tolist() == ["007", "NA", "1.50"]
    assert printed["input row"].tolist() == ["1.5", "2", "3"]
    with pytest.raises(InputError, match=r"no column 'mrn' \(keep\)"):
        run.predict(new, keep="mrn")


def test_a_model_of_images_trains_and_predicts_from_a_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.read_csv(image_list(tmp_path))
    settings = TABLE | {"dataset": "images", "path_column": "file", "engine": "local"}
    run = lipfed_flwr.run(data=table, model="logistic", image_size=8, data_dir="cache", **settings)
    (tmp_path / table["file"][1]).write_text("broken")
    (tmp_path / table["file"][2]).unlink()
    for source in (table, "scans.csv"):
        result = run.predict(source, keep="outcome,patient")
        assert result["patient"].astype(int).tolist() == table["patient"].drop([1, 2]).tolist()
        assert (result["outcome"] == result["prediction"]).all()
        assert (
            lipfed_flwr.audit(run, data=source, accept="trained-on").subgroups["correct"].sum()
            == 38
        )
    with pytest.raises(InputError, match="a folder has none"):
        run.predict("scans", keep="patient")
