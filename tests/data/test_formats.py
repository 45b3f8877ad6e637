"""Which formats are read, which are refused by their name, and what `data` alone implies."""

import gzip
import pickle
import shutil
import sqlite3

import numpy as np
import openpyxl
import pandas as pd
import pytest
from made_up import image_folders, image_list, patients, scores
from openpyxl.styles import Font

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.config.resolve import core_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.problems import Problems, StopError
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.survey import Kind
from lipfed_flwr.data.tables.finding import read_table

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports")
TABLE = {"label": "outcome", "client_column": "site"}
DICOM = bytes(128) + b"DICM" + bytes(300)


def task_of(data, **settings):
    console = Console(lambda _: None)
    return open_data(core_settings({"data": data, **settings}), console).task(), console.problems


def sheet_of(table, **settings):
    return read_table(table, core_settings({"label": "outcome", **settings}), [], Problems())


def one_file_per_site(folder):
    folder.mkdir()
    for name, rows in patients().groupby("site"):
        rows.drop(columns="site").to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def as_csv(tmp_path_factory):
    patients().to_csv(file := tmp_path_factory.mktemp("csv") / "all.csv", index=False)
    return task_of(file, **TABLE)[0]


def test_the_dataset_follows_from_the_data(tmp_path):
    listed, folder = image_list(tmp_path), one_file_per_site(tmp_path / "sites")
    (tmp_path / "scans/notes.txt").write_text("Taken in 2020.")
    for given, dataset in [
        ({"data": listed}, "table"),
        ({"data": folder}, "table"),
        ({"data": tmp_path / "scans"}, "images"),
        ({"data": listed, "path_column": "file"}, "images"),
        ({"data": tmp_path / "scans", "dataset": "fer2013"}, "fer2013"),
        ({"data": tmp_path, "dataset": "table"}, "table"),
        ({}, "sample"),
    ]:
        assert core_settings(given).dataset == dataset
    with pytest.raises(InputError, match=r"scans\.csv.*dataset"):
        core_settings({"data": tmp_path})
    with pytest.raises(InputError, match="does not exist"):
        task_of(tmp_path / "misspelt")
    run = lipfed_flwr.run(data=patients(), rounds=1, out=tmp_path / "run", quiet=True, **TABLE)
    assert (run.settings["dataset"], run.settings["model"]) == ("table", "logistic")


@pytest.mark.parametrize("version", [114, 118])
def test_stata_gives_labels_and_dates(version, tmp_path, as_csv):
    table = patients().astype({"dose": "float32"})
    table["sex"] = (table["sex"] == "M").astype("int8") + 1
    labels, dates = {"sex": {1: "F", 2: "M"}}, {"seen": "td"}
    file = tmp_path / "all.dta"
    table.to_stata(
        file, write_index=False, value_labels=labels, convert_dates=dates, version=version
    )
    assert task_of(file, **TABLE)[0] == as_csv
    file.write_bytes(file.read_bytes()[:700])
    with pytest.raises(InputError, match=r"all\.dta"):
        task_of(file, **TABLE)


def test_a_parquet_folder_is_one_table(tmp_path, as_csv):
    patients().to_parquet(hive := tmp_path / "export", partition_cols=["site"])
    found = task_of(hive, **TABLE)[0]
    assert (found.clients, found.labels) == (as_csv.clients, as_csv.labels)
    assert found.table.columns["age"] == as_csv.table.columns["age"]

    (spark := tmp_path / "all.parquet").mkdir()
    for name in ("_SUCCESS", ".part-00000.snappy.parquet.crc"):
        (spark / name).touch()
    for k, rows in enumerate((patients()[:100], patients()[100:])):
        rows.to_parquet(spark / f"part-0000{k}-c000.snappy.parquet")
    assert task_of(spark, **TABLE)[0] == as_csv

    (hive / "site=East").mkdir()
    with pytest.raises(InputError, match="site=East"):
        task_of(hive, **TABLE)


def test_partitions_keep_their_names_as_typed(tmp_path):
    table = pd.DataFrame({"site": ["007", "a/b", None], "outcome": [1, 0, 1]})
    table.to_parquet(tmp_path / "t", partition_cols=["site"])
    assert sorted(sheet_of(tmp_path / "t").column("site", "").texts) == ["", "007", "a/b"]


def test_sites_of_any_readable_format_share_a_folder(tmp_path):
    folder = one_file_per_site(tmp_path / "sites")
    for name in ("North", "Süd"):
        rows = pd.read_csv(folder / f"{name}.csv")
        (folder / f"{name}.csv").unlink()
        if name == "North":
            rows.to_stata(folder / "North.dta", write_index=False)
        else:
            rows.to_parquet(folder / "Süd.parquet", partition_cols=["ward"])
    for note in ("README", "heart-disease.names", "codebook.pdf", "North.json"):
        (folder / note).write_text("%PDF, or any other note")
    task, problems = task_of(folder, label="outcome")
    assert task.clients == ["North", "Süd", "West End"]
    assert [p.count for p in problems if p.code == "not-a-table"] == [4]


def test_a_dot_in_the_names_hides_no_site(tmp_path):
    patients().to_csv(tmp_path / "St.Mary.csv")
    (tmp_path / "St.Luke.sav").touch()
    with pytest.raises(InputError, match="SPSS"):
        task_of(tmp_path, label="outcome")


def test_a_site_that_came_as_a_folder_does_not_vanish(tmp_path):
    folder = one_file_per_site(tmp_path / "sites")
    for name in ("old/North.csv", "East/export.csv"):
        (folder / name).parent.mkdir()
        shutil.copy(folder / "North.csv", folder / name)
    with pytest.raises(StopError) as stop:
        task_of(folder, label="outcome")
    assert [(p.code, p.site) for p in stop.value.problems] == [("site-in-subfolder", "East")]
    _, problems = task_of(folder, label="outcome", accept="site-in-subfolder:East")
    assert [p.site for p in problems if p.accepted] == ["East"]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded.",)


@pytest.mark.parametrize(
    ("name", "write", "told"),
    [
        ("East.sav", lambda p: p.write_bytes(b"$FL2@(#)"), "SPSS"),
        ("East.sas7bdat", lambda p: p.write_bytes(bytes(99)), "SAS"),
        ("East.RData", lambda p: p.write_bytes(gzip.compress(b"RDX3\n")), "R"),
        ("East.json.gz", patients()[["age"]].to_json, "JSON"),
        ("East.csv", patients().to_feather, "Feather"),
        ("East.h5", lambda p: p.write_bytes(b"\x89HDF\r\n"), "HDF5"),
        ("East", lambda p: sqlite3.connect(p).execute("create table t (a)"), "SQLite"),
        ("East.pkl", lambda p: p.write_bytes(pickle.dumps(Trap())), "pickle"),
        ("East.csv.zip", patients().to_csv, "zip"),
    ],
)
def test_another_format_is_refused_by_name(name, write, told, tmp_path):
    write(file := one_file_per_site(tmp_path / "sites") / name)
    for data, settings in ((file, TABLE), (file.parent, {"label": "outcome"})):
        with pytest.raises(InputError, match=rf"{name}.*\b{told}\b"):
            task_of(data, dataset="table", **settings)


@pytest.mark.parametrize("rows", [300, 30_000])
def test_an_id_is_not_taken_for_the_site(rows):
    table = scores(rows).reset_index(names="record")
    with pytest.raises(InputError, match="'record'"):
        lipfed_flwr.audit(table, label="died", client_column="record", score="risk")


def test_dicom_ages_are_years():
    def read(*cells):
        sheet = sheet_of(pd.DataFrame({"age": cells}))
        column = sheet.column("age", "")
        return column.values(Kind.NUMBER)[0][column.codes]

    expected = [41, 0.5, 84 / 365.25, 3 / 365.25, 7, 63, np.nan]
    np.testing.assert_allclose(read("041Y", "006M", "012W", "003D", "7Y", "63", ""), expected)
    for codes in (("101W", "102D"), ("041Y", "041X"), ("2D", "3D")):
        assert np.isnan(read(*codes)).all()

    table = scores(600).assign(age=np.arange(600) % 90)
    settings = {"label": "died", "client_column": "hospital", "score": "risk", "quiet": True}
    plain, typed = (
        lipfed_flwr.audit(table.assign(age=ages), group_by="age:60", **settings)
        for ages in (table["age"], table["age"].map("{:03}Y".format))
    )
    assert typed.subgroups.equals(plain.subgroups)


@pytest.mark.parametrize(
    ("place", "content", "told"),
    [
        ("new/up/1.dcm", b"", "DICOM"),
        ("new/up/study/IM0001", DICOM, "DICOM"),
        ("new/1.2.840.113", DICOM, "DICOM"),
        ("lab/up/x.npy", b"", "NumPy"),
        ("new.npz", b"", "NumPy"),
        ("new/up/1.nii.gz", b"", "NIfTI"),
        ("new.zip", b"", "zip"),
    ],
)
def test_scans_are_refused_by_name_also_at_one_site(place, content, told, tmp_path):
    for root in (image_folders(tmp_path / "some", per_label=3), tmp_path / "only"):
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        (root / place).write_bytes(content)
        with pytest.raises(InputError, match=told) as refusal:
            task_of(root, image_size=16)
        assert told in refusal.value.sendable and "/" not in refusal.value.sendable


def test_scans_are_refused_in_a_list_and_by_predict(tmp_path):
    table = pd.read_csv(listed := image_list(tmp_path))
    (tmp_path / "scans/lab/up/1.dcm").write_bytes(DICOM)  # the original of 1.png
    settings = {"image_size": 16, "rounds": 1, "model": "logistic", "quiet": True}
    run = lipfed_flwr.run(data=tmp_path / "scans", out=tmp_path / "run", **settings)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/a.dcm").write_bytes(DICOM)
    (tmp_path / "named-wrongly.png").write_bytes(DICOM)
    for source in ("new", "new/a.dcm", "named-wrongly.png"):
        with pytest.raises(InputError, match="DICOM"):
            run.predict(tmp_path / source)
    for name in ("new/a.dcm", "new/a"):
        table.assign(file=[name, *table["file"][1:]]).to_csv(listed, index=False)
        with pytest.raises(InputError, match="DICOM"):
            task_of(listed, path_column="file", image_size=16, **TABLE)


@pytest.mark.parametrize("has_images", [False, True])
def test_a_site_without_label_folders_does_not_vanish(has_images, tmp_path):
    (site := image_folders(tmp_path / "scans") / "ward").mkdir()
    if has_images:
        shutil.copytree(tmp_path / "scans/lab/up", site, dirs_exist_ok=True)
    with pytest.raises(StopError) as stop:
        task_of(site.parent, image_size=16)
    assert [(p.code, p.site) for p in stop.value.problems] == [("lost-site", "ward")]
    task, _ = task_of(site.parent, image_size=16, accept="lost-site:ward")
    assert task.clients == ["clinic", "lab"]


@pytest.mark.parametrize("cell", ["A1048576", "XFD2", "XFD1048576", "GJH90000"])
def test_a_stray_cell_is_refused_and_mere_formatting_is_not(cell, tmp_path):
    book, file = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in (["age", "outcome"], [40, "ill"], [50, "well"]):
        book.active.append(row)
    book.active[cell].font = Font(bold=True)
    book.create_sheet("Other")[cell] = "x"
    book.save(file)
    assert len(sheet_of(file, sheet="Sheet").lines) == 2
    book.active[cell] = 1
    book.save(file)
    with pytest.raises(InputError, match="'Sheet'"):
        sheet_of(file, sheet="Sheet")
