"""A misread column at one site looks like bias, so each gives its right value or a message."""

import re
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
from support import CHECKOUT
from test_tables import BASE, CLEAN, TABLE, Opened, opened, saved  # noqa: F401

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.data.loading import agree_on_task, open_site
from lipfed_flwr.data.tables.reading.sheet import read_sheet
from lipfed_flwr.data.tables.reading.values import Kind

# ruff: noqa: F811
NORTH = TABLE["site"] == "North"


def cycled(*values):
    return np.resize(np.array(values, dtype=object), len(TABLE))


def at_north(column, change):
    table = TABLE.astype({column: object})
    table.loc[NORTH, column] = table.loc[NORTH, column].map(change, na_action="ignore")
    return table


def count(table):
    return sum(len(table.examples(split)[1]) for split in ("train", "evaluate"))


def sheet_of(content, folder, **settings):
    path = folder / "t.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_sheet(
        path, resolve_settings(BASE | {"data": path} | settings), ["site"], Problems()
    )


def test_digits_of_another_script_are_numbers(tmp_path):
    sheet = sheet_of("site,dose\na,\u0663\u0665\nb,\uff14\nc,2.5\n", tmp_path)
    assert sheet.numbers(sheet.column("dose", ""), np.arange(3), Kind.NUMBER).tolist() == [
        35,
        4,
        2.5,
    ]


def test_names_stay_as_typed(opened):
    table = TABLE.assign(
        site=cycled("NA", "1E2", "100", "5%"),
        outcome=cycled("None", "1.0", "1", "-", "."),
        ward=cycled("1e3", "1000", "01/02/2024", "(7)", "x", "x", "1e3"),
    )
    read = opened(table, categorical="ward")
    assert set(read.task.clients) == {"NA", "1E2", "100", "5%"}
    assert set(read.task.labels) == {"None", "1", "-"} and count(read) == 240 * 4 / 5
    assert set(read.task.table.columns["ward"].values) == set(
        table["ward"][table["outcome"] != "."]
    )
    assert (
        "labels are taken as typed: -, None" in read.warnings
        and "sites are taken as typed: NA" in read.warnings
    )
    assert "NA" not in opened(table, categorical="ward", missing_values="site=NA").task.clients


def test_a_row_with_a_site_and_a_label_is_data(opened):
    table = TABLE.copy()
    table.insert(0, "surgery", ["Partial"] * 100 + ["Mean"] * 40 + ["Grand total"] * 100)
    assert count(opened(table)) == 240


def test_percentages_have_one_scale(opened, tmp_path):
    with pytest.raises(InputError, match="column 'age': some numbers have a %"):
        opened(at_north("age", "{}%".format), accept="other-scale")
    shares = opened(TABLE.assign(age=TABLE["age"] / 100))
    assert opened(TABLE.assign(age=TABLE["age"].map("{} %".format))) == shares
    mixed = opened(
        TABLE.assign(age=np.where(NORTH, TABLE["age"].map("{}%".format), TABLE["age"] / 100))
    )
    assert mixed == shares and "Cells of 'age' without the %" in mixed.warnings


@pytest.mark.parametrize("unit", [" mg/dL", "mmHg", " °C", " kg/m2", " µg", " g", "/min"])
def test_a_unit_that_the_whole_column_has(unit, opened):
    table = TABLE.assign(dose=TABLE["dose"].map(f"{{}}{unit}".format, na_action="ignore"))
    read = opened(table)
    assert read == opened(CLEAN) and read.task.table.columns["dose"].unit == unit.strip()


def test_codes_and_two_units_are_not_numbers(opened, tmp_path):
    table = TABLE.assign(
        ward=cycled("3A", "4A"), sex=cycled("1st", "2nd"), age=cycled("<30", "30-60", ">60")
    )
    columns = opened(table).task.table.columns
    assert {columns[name].type for name in ("ward", "sex", "age")} == {"category"}

    (folder := tmp_path / "sites").mkdir()
    for site, unit in (("North", "mg/L"), ("Süd", "mg/dL")):
        rows = TABLE[TABLE["site"] == site].drop(columns="site")
        rows.assign(age=rows["age"].map(f"{{}} {unit}".format)).to_csv(folder / f"{site}.csv")
    with pytest.raises(InputError, match=r"column 'age': '\d+ mg/dL' is not a number in mg/L"):
        Opened(folder, client_column=None)


def test_a_bound_is_the_value_and_lies_on_its_own_side_of_a_cut(opened):
    ages = (
        TABLE["age"].astype(object).mask(TABLE["age"] < 30, "<30").mask(TABLE["age"] > 80, "> 80")
    )
    read = opened(TABLE.assign(age=ages), group_by="age:30:80")
    clipped = opened(TABLE.assign(age=TABLE["age"].clip(30, 80)))
    assert torch.allclose(read.examples("train")[0], clipped.examples("train")[0])
    assert torch.equal(
        read.examples("train")[2], opened(CLEAN, group_by="age:30:80").examples("train")[2]
    )
    assert f"where <8 is taken as 8: {(ages != TABLE['age']).sum()} " in read.warnings


@pytest.mark.parametrize("settings", [{}, {"categorical": "ward"}])
def test_several_answers_are_a_category(settings, opened):
    read = opened(TABLE.assign(ward=cycled("1", "4", "1,4", "2,10", "1,2,4")), **settings)
    assert set(read.task.table.columns["ward"].values) == {"1", "4", "1,4", "2,10", "1,2,4"}
    assert ("set decimal to comma" in read.warnings) == (not settings)


def test_decimal_commas_in_a_comma_separated_file(opened):
    assert opened(saved(decimal=",")) == opened(CLEAN)
    halves = opened(TABLE.assign(ward=cycled("1,5", "2,5")), decimal="comma")
    assert halves.task.table.columns["ward"].mean == pytest.approx(2, abs=0.1)


def test_columns_with_one_name(opened):
    def with_more(name, values):
        return pd.concat([TABLE, pd.Series(values, name=name)], axis=1)

    read = opened(with_more("age", TABLE["age"]))
    assert read == opened(CLEAN) and "repeats of the column 'age'" in read.warnings
    assert opened(with_more("ward", TABLE["sex"]), drop_columns="ward") == opened(
        CLEAN, drop_columns="ward"
    )
    both = opened(with_more("Age", TABLE["age"] + 100)).task.table.columns
    assert both["Age"].mean - both["age.1"].mean == pytest.approx(100)
    assert opened(with_more("OUTCOME", TABLE["ward"])).task.labels == ["ill", "well"]
    with pytest.raises(InputError, match="two different columns named 'outcome'"):
        opened(with_more("outcome", TABLE["ward"]))


def test_sas_dates_and_an_id_by_its_prefix(opened):
    assert (
        opened(saved(date_format="%d%b%Y:00:00:00").upper()).task.table.columns["SEEN"]
        == (opened(CLEAN).task.table.columns["seen"])
    )
    assert "'id_case' looks like an ID" in opened(TABLE.assign(id_case=TABLE.index * 7919)).warnings


@pytest.mark.parametrize(("name", "encoding"), [("Казань", "cp1251"), ("Πάτρα", "cp1253")])
def test_another_encoding_gets_a_warning_until_it_is_named(name, encoding, opened):
    content = CLEAN.replace("Süd", name).encode(encoding)
    assert "set encoding" in opened(content).warnings
    assert name in opened(content, encoding=encoding).task.clients
    with pytest.raises(InputError, match="encoding"):
        opened(CLEAN, encoding="cyrilic")


@pytest.mark.parametrize(
    "row", [b"S\xfcd,1,1,F,a,,ill\n", b"x,1 kg,5%,F,Total,,ill\n", b"x,1,1,F,a,,ill,margin\n"]
)
def test_under_privacy_one_row_changes_no_other(row, tmp_path):
    def read(content):
        (tmp_path / "s.toml").touch()
        sheet = sheet_of(content, tmp_path, dp_epsilon=1, schema_file=tmp_path / "s.toml")
        rows = np.arange(len(sheet.lines))[-240:]
        return [
            [
                *c.names(rows),
                *c.contents[c.codes[rows]],
                *map(str, sheet.numbers(c, rows, Kind.NUMBER)),
            ]
            for c in (sheet.column(name, "") for name in sheet.names)
        ]

    header, body = (
        saved(TABLE.assign(age=TABLE["age"].map("{} kg".format))).encode().split(b"\n", 1)
    )
    assert read(header + b",\n" + row + body) == read(header + b",\n" + body)


def test_the_quick_and_the_general_reader_agree(tmp_path, monkeypatch):
    def read():
        sheet = sheet_of(content, tmp_path)
        rows = np.arange(len(sheet.lines))
        return sheet.lines.tolist(), [sheet.column(n, "").names(rows).tolist() for n in sheet.names]

    content = 'Title\r\n\r\nsite,x,y\r\na,"1,""2""", 3\r\n\r\n,,\r\nSITE,x,y\r\nnote,,\r\nb,,4'
    expected = [4, 9], [["a", "b"], ['1,"2"', ""], ["3", "4"]]
    assert read() == expected
    monkeypatch.setattr("lipfed_flwr.data.tables.reading.formats._LEAST_BYTES_FOR_ARROW", 0)
    monkeypatch.delattr("lipfed_flwr.data.tables.reading.layout.as_table")
    assert read() == expected


def test_reading_imports_no_pytorch():
    code = "import sys, lipfed_flwr.data.tables.reading.sheet; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT).returncode == 0


def test_sites_that_are_alike_get_no_warning(opened):
    generator, rows = np.random.default_rng(0), 1500
    table = pd.DataFrame(
        {
            "site": generator.choice(12, rows, p=np.arange(1, 13) / 78),
            "outcome": generator.integers(2, size=rows),
            "skewed": generator.lognormal(0, 1, rows).round(2),
            "rare": generator.random(rows) < 0.02,
            "visits": generator.poisson(0.3, rows),
            "job": [f"j{code}" for code in generator.zipf(1.5, rows) % 60],
        }
    )
    assert "Site " not in opened(table).warnings


SPELLINGS = (
    '\n[spellings]\nsex = { female = "F", Male = "M" }\noutcome = { 1 = "ill", 0 = "well" }\n'
)


def respelled_table():
    table = at_north("sex", {"F": "Female", "M": "Male"}.get)
    return table.assign(outcome=np.where(NORTH, (TABLE["outcome"] == "ill") * 1, TABLE["outcome"]))


def test_a_schema_maps_spellings(opened, tmp_path):
    settings = {"group_by": "sex", "schema_file": tmp_path / "s.toml"}
    with pytest.raises(InputError, match="other-labels:North,other-codes:sex"):
        opened(respelled_table(), group_by="sex", drop_columns="sex")
    assert (
        "Y and yes, N and no"
        in opened(TABLE.assign(outcome=cycled("no", "Y", "N", "yes"))).warnings
    )

    (tmp_path / "s.toml").write_text(opened(CLEAN, group_by="sex").task.table.to_toml() + SPELLINGS)
    mapped = opened(respelled_table(), **settings)
    assert mapped == opened(CLEAN, group_by="sex") and mapped.warnings == ""
    assert tomllib.loads(mapped.task.table.to_toml())["spellings"]["sex"]["Male"] == "M"


def test_a_deployments_server_compares_the_surveys_after_the_spellings(opened, tmp_path):
    (tmp_path / "s.toml").write_text(opened(CLEAN).task.table.to_toml() + SPELLINGS)
    table = respelled_table().assign(dose=at_north("dose", lambda dose: dose * 100)["dose"])
    table.to_csv(tmp_path / "t.csv", index=False)
    settings = resolve_settings(
        BASE
        | {"data": tmp_path / "t.csv", "schema_file": tmp_path / "s.toml", "accept": "other-scale"}
    )
    quiet, warnings = Console(lambda line: None), []
    surveys = [open_site(settings, s, None, quiet).surveys()[0] for s in table["site"].unique()]
    agree_on_task(settings, surveys, lambda *found: warnings.extend(found))
    assert [(p.code, p.site, p.column) for p in warnings] == [("other-scale", "North", "dose")]


def test_a_run_keeps_warnings_by_site_unless_it_is_private(opened, tmp_path, capsys, no_charts):
    (tmp_path / "s.toml").write_text(opened(CLEAN).task.table.to_toml())
    at_north("dose", lambda dose: dose * 100).to_csv(tmp_path / "t.csv", index=False)
    settings = BASE | {
        "data": tmp_path / "t.csv",
        "rounds": 1,
        "method": "fedavg",
        "accept": "other-scale",
    }
    summary = lipfed_flwr.run(**settings, out=tmp_path / "plain").summary
    [(site, [text])] = summary["site_warnings"].items()
    assert site == "North" and "'dose'" in text and len(summary["warnings"]) == 1

    capsys.readouterr()
    settings |= {"dp_epsilon": 1, "schema_file": tmp_path / "s.toml"}
    summary = lipfed_flwr.run(**settings, out=tmp_path / "private").summary
    assert re.search("Site North: The column 'dose'", capsys.readouterr().out)
    assert summary["site_warnings"] == {} and "dose" not in str(summary)


def by_the_manual(table, schema):
    """Follows docs/data.md, and uses nothing of the package."""
    numbers, indicators = [], []
    for name, rule in schema["columns"].items():
        x = table[name]
        if rule["type"] == "category":
            for value, p in zip(rule["values"], rule["shares"], strict=True):
                indicators.append(((x.fillna("") == value) - p) / max((p * (1 - p)) ** 0.5, 0.25))
            continue
        if rule["type"] == "date":
            x = (x - pd.Timestamp("1970-01-01")) / pd.Timedelta(days=1)
        numbers.append(((x - rule["mean"]) / rule["std"]).clip(-10, 10).fillna(0))
        if rule["missing"]:
            numbers.append(x.isna())
    return torch.tensor(np.array(numbers + indicators, dtype=np.float32).T)


def test_predict_follows_the_manual(tmp_path, capsys, no_charts):
    table = TABLE.assign(ward=cycled(*"ab" * 15, "rare", None))
    table.to_csv(tmp_path / "t.csv", index=False)
    run = lipfed_flwr.run(**BASE, data=tmp_path / "t.csv", method="fedavg", out=tmp_path / "run")
    capsys.readouterr()
    run.predict(table)
    assert capsys.readouterr().err == ""

    table.loc[:2, ["age", "ward"]] = [[900, "new"], [40, None], [50, "rare"]]
    features = by_the_manual(table, tomllib.loads((run.path / "schema.toml").read_text()))
    expected = run.model(features).softmax(dim=1)[:, 0].tolist()
    assert run.predict(table)["p(ill)"].tolist() == pytest.approx(expected, abs=1e-6)
