"""Users' tables: an untidy file gives the clean file's examples, or a message that names the cause."""

import gzip
import io
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from made_up import patients
from sklearn.linear_model import LogisticRegression
from support import CHECKOUT, distance, final_model

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.cli import main
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.tables.reading import formats

TABLE = patients()
CLEAN = TABLE.to_csv(index=False)
BASE = {"dataset": "table", "label": "outcome", "client_column": "site"}


class Opened:
    def __init__(self, path, **settings):
        console = Console(lambda line: None)
        self.data = open_data(resolve_settings(BASE | {"data": path} | settings), console)
        self.task = self.data.task()
        self.warnings = " ".join(console.warnings)

    def examples(self, split):
        parts = [self.data.examples(self.task, k, split) for k in range(len(self.task.clients))]
        batches = [part.batch(np.arange(len(part))) for part in parts]
        return [torch.cat(column) for column in zip(*batches, strict=True)]

    def __eq__(self, other):
        names = [(o.task.clients, o.task.groups, o.task.input_shape) for o in (self, other)]
        return names[0] == names[1] and all(
            ours.shape == theirs.shape and torch.allclose(ours, theirs)
            for split in ("train", "evaluate")
            for ours, theirs in zip(self.examples(split), other.examples(split), strict=True)
        )


@pytest.fixture
def opened(tmp_path):
    def open_content(content, name="t.csv", **settings):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(content)
        result = Opened(tmp_path / name, **settings)
        assert (tmp_path / name).read_bytes() == content
        return result

    return open_content


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "t.csv"
    path.write_text(CLEAN)
    return Opened(path)


def saved(table=TABLE, **options):
    return table.to_csv(**{"index": False} | options)


def doses(spell, **options):
    return saved(TABLE.assign(dose=TABLE["dose"].map(spell, na_action="ignore")), **options)


def binary(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def workbook_with_title_and_notes(buffer):
    with pd.ExcelWriter(buffer) as writer:
        pd.DataFrame({"Notes": ["outcome", "from the ward book"]}).to_excel(
            writer, sheet_name="About"
        )
        TABLE.to_excel(writer, sheet_name="Data", index=False, startrow=3, startcol=1)
        writer.sheets["Data"]["A1"] = "Patients, 2024"


def untidy_names(column):
    return TABLE[column].where(TABLE.index % 5 > 0, " " + TABLE[column].str.swapcase() + "\u00a0")


HEADER, BODY = CLEAN.split("\n", 1)
VARIANTS = {
    "semicolons and decimal commas": saved(sep=";", decimal=","),
    "tabs": saved(sep="\t"),
    "sep line": "sep=|\r\n" + saved(sep="|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "thousands": doses(lambda dose: f"{dose:,.2f}"),
    "German thousands": doses(lambda d: f"{d:,.2f}".translate(str.maketrans(",.", ".,")), sep=";"),
    "French thousands": doses(lambda d: f"{d:,.2f} €".replace(",", "\u202f").replace(".", ",")),
    "exponents": doses(lambda dose: f"{dose:.6E}"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": saved(sep="\t").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "full-width letters": CLEAN.replace("well", "\uff57ell", 3),
    "a stray NUL": CLEAN.replace("well", "we\0ll", 1),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "Patients; by site, 2024\n\noutcome,,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,\n", 9),
    "footer": CLEAN + "Total,999,5,,,,\nExported by the ward system\n",
    "repeated header": CLEAN + HEADER + "\n",
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "row numbers from R": saved(index=True, index_label=False),
    "a row of means": CLEAN + "Mean,55,1800,x,x,2024-01-01,0.5\n",
    "a margin to the last column": CLEAN.replace("\n", "," * 6000 + "\n", 2),
    "row numbers": saved(index=True),
    "another order": saved(TABLE[TABLE.columns[::-1]]),
    "header in capitals": HEADER.upper().replace(",", " ,") + "\n" + BODY,
    "mixed case": saved(
        TABLE.assign(**{name: untidy_names(name) for name in ("site", "outcome", "sex")})
    ),
    **{f"missing as {word}": saved(na_rep=word) for word in ("?", "NA", "#N/A", "-", "None")},
    **{
        f"dates as {style}": saved(date_format=style)
        for style in (
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%d-%b-%y",
            "%B %d, %Y",
            "%Y%m%d",
            "%Y/%m/%d 00:00",
        )
    },
    "Excel": binary(workbook_with_title_and_notes),
    "Parquet": binary(TABLE.astype({"sex": "category", "dose": "float32"}).to_parquet),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it(variant, opened, clean):
    assert opened(VARIANTS[variant]) == clean


@pytest.mark.parametrize("content", [BODY, "My title\n" + BODY.replace(",", ";"), CLEAN])
def test_columns_names_a_file_with_or_without_a_header(content, opened, clean):
    assert opened(content, columns=HEADER) == clean


def test_a_folder_of_sites_in_different_forms_equals_one_file(tmp_path, clean):
    sites = {name: rows.drop(columns="site") for name, rows in TABLE.groupby("site")}
    sites["North"].to_excel(tmp_path / "North.xlsx", index=False)
    sites["Süd"].iloc[:, ::-1].to_csv(tmp_path / "Süd.CSV", index=False, sep=";", decimal=",")
    sites["West End"].to_parquet(tmp_path / "West End.parquet")
    for litter in (".DS_Store", "~$North.xlsx", "README.txt"):
        (tmp_path / litter).write_text("not a table")
    assert Opened(tmp_path, client_column=None) == clean
    sites["North"].drop(columns="ward").to_excel(tmp_path / "North.xlsx", index=False)
    with pytest.raises(InputError, match=r"North\.xlsx has no column 'ward', but .*Süd"):
        Opened(tmp_path, client_column=None)


def test_a_site_name_merged_over_its_rows(opened):
    table = TABLE.sort_values("site", kind="stable")
    book = openpyxl.load_workbook(
        io.BytesIO(binary(lambda buffer: table.to_excel(buffer, index=False)))
    )
    book.active.merge_cells(f"A2:A{1 + (table['site'] == 'North').sum()}")
    assert opened(binary(book.save)) == opened(table)


def with_cell(row, column, value):
    table = TABLE.astype(object)
    table.loc[row, column] = value
    return saved(table)


def two_sheets(buffer):
    with pd.ExcelWriter(buffer) as writer:
        TABLE.to_excel(writer, sheet_name="2023", index=False)
        TABLE.to_excel(writer, sheet_name="2024", index=False)


OPEN_NUMBERS = saved(
    TABLE.assign(dose=[f"{1 + row % 7},{100 + row}" for row in TABLE.index]), sep=";"
)
OPEN_DATES = saved(
    TABLE.assign(seen=[f"0{1 + row % 9}/0{1 + row % 7}/2024" for row in TABLE.index])
)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (
            with_cell(7, "age", "fourty"),
            {},
            "t.csv, line 9, column 'age': 'fourty' is not a number",
        ),
        (
            with_cell(7, "seen", "31/02/2024"),
            {},
            "line 9, column 'seen': '31/02/2024' is not a date",
        ),
        (OPEN_NUMBERS, {}, "can be read in two ways. Set decimal to point or comma"),
        (OPEN_DATES, {}, "can be read in two ways. Set date-order"),
        (with_cell(7, "ward", "x").replace(",x,", ",x,y,"), {}, "line 9 has 8 cells"),
        (with_cell(7, "ward", "x").replace(",x,", ',"x,'), {}, "line 9: a quote"),
        (CLEAN + HEADER.replace("age,dose", "dose,age"), {}, "line 242 repeats the header with"),
        (BODY, {}, "seems to have no header"),
        (BODY, {"columns": "site,age,outcome"}, "has 7 columns, but the setting columns names 3"),
        (CLEAN, {"label": "outcom"}, "no column 'outcom' (label). Did you mean 'outcome'?"),
        (CLEAN, {"drop_columns": "wart"}, "Did you mean 'ward'?"),
        (CLEAN, {"group_by": "race"}, "no column 'race' (group-by)"),
        (CLEAN, {"client_column": None}, "set client-column"),
        (CLEAN, {"label": "dose"}, "label-threshold"),
        (CLEAN, {"label": "age", "label_threshold": 500}, "Every training row has the label"),
        (HEADER + "\n", {}, "no rows of data"),
        ("", {}, "is empty"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)) + bytes(99), {}, "is not text"),
        (VARIANTS["Excel"][:999], {}, "Cannot open"),
        (VARIANTS["Parquet"][:999], {}, "Cannot read"),
        (binary(two_sheets), {}, "several sheets"),
        ("site,outcome" + ",x" * 5000, {}, "the limit is 5,000"),
    ],
    ids=lambda value: (
        value if isinstance(value, str) and "\n" not in value and len(value) < 80 else ""
    ),
)
def test_what_cannot_be_read_is_named(content, settings, message, opened):
    with pytest.raises(InputError, match=re.escape(message)):
        opened(content, **settings)


def test_the_way_out_works(opened, clean):
    assert 1 < opened(OPEN_NUMBERS, decimal="comma").task.table.columns["dose"].mean < 8
    assert opened(OPEN_NUMBERS, decimal="point").task.table.columns["dose"].mean > 1000
    assert opened(OPEN_DATES, date_order="day-first") != opened(
        OPEN_DATES, date_order="month-first"
    )
    assert opened(binary(two_sheets), sheet="2024") == clean
    assert opened(saved(na_rep="-999.0"), missing_values="dose=-999") == clean


def test_a_slip_or_an_unused_column_does_not_decide_what_a_comma_means(opened):
    table = TABLE.assign(dose=[f"1,{100 + row}" for row in TABLE.index], choices="1,2")
    table.loc[5, "dose"] = "12,50"
    assert opened(table, drop_columns="choices").task.table.columns["dose"].mean > 1000


def test_a_setting_for_one_site_does_not_override_what_another_file_shows(opened):
    table = TABLE.assign(age=TABLE["age"] + 0.5, dose=[f"1.{101 + 2 * row}" for row in TABLE.index])
    assert opened(table, decimal="comma").task.table.columns["dose"].mean < 2


def test_what_only_looks_like_a_gap_a_total_or_a_broken_quote(opened):
    table = TABLE.assign(outcome=TABLE["outcome"].map({"ill": "1", "well": "0"}))
    table.loc[:5, "outcome"] = "."
    table.insert(0, "surgery", np.resize(["Partial", "Subtotal", "Total"], len(table)))
    table["code"] = np.resize(["250.1", "250.10", "038"], len(table))
    table["note"] = np.resize(["fine", "cough\nfever, chills, nausea\nok"], len(table))
    read = opened(table, categorical="code")
    assert read.task.labels == ["0", "1"]
    assert sum(len(read.examples(split)[1]) for split in ("train", "evaluate")) == len(table) - 6
    assert read.task.table.columns["code"].values == ["038", "250.1", "250.10"]


def test_doubtful_years_get_a_warning(opened):
    table = TABLE.assign(seen=np.resize(["14/03/45", "14/03/05"], len(TABLE)))
    warnings = opened(table).warnings
    assert "two-digit years" in warnings


def test_a_file_past_the_limit_is_refused(opened, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 5000)
    for content in (CLEAN, VARIANTS["gzip"]):
        with pytest.raises(InputError, match="over the limit"):
            opened(content)


def test_features_by_hand(opened, tmp_path):
    (tmp_path / "s.toml").write_text(
        'labels = [0, 1]\n[columns.x]\ntype = "number"\nmean = 10\nstd = 2\nmissing = true\n'
        '[columns.c]\ntype = "category"\nvalues = ["", 7.0]\n'
    )
    content = "site,outcome,c,x\nA,0,7.0,14\nA,1,,?\nA,1,8,9999\n"
    table = opened(content, schema_file=tmp_path / "s.toml")
    rows = torch.cat([table.examples(split)[0] for split in ("train", "evaluate")])
    assert sorted(rows.tolist()) == [[0, 1, 1, 0], [2, 0, 0, 1], [10, 0, 0, 0]]

    with (tmp_path / "s.toml").open("a") as file:
        file.write("shares = [0, 0.2]")
    table = opened(content, schema_file=tmp_path / "s.toml")
    rows = torch.cat([table.examples(split)[0] for split in ("train", "evaluate")])
    assert sorted(rows.tolist()) == [[0, 1, 4, -0.5], [2, 0, 0, 2], [10, 0, 0, -0.5]]


def test_scaling_is_that_of_the_training_rows_and_test_rows_change_nothing(opened, clean):
    sides = zip(*map(clean.data._split, clean.task.clients), strict=True)
    train, test = (np.concatenate([part.rows for part in side]) for side in sides)
    assert len(test) == pytest.approx(len(TABLE) / 5, abs=2) and not set(train) & set(test)
    dose = clean.task.table.columns["dose"]
    assert (dose.mean, dose.std) == pytest.approx(
        (TABLE["dose"][train].mean(), TABLE["dose"][train].std(ddof=0))
    )

    shares = TABLE["sex"][train].value_counts(normalize=True).sort_index().tolist()
    assert clean.task.table.columns["sex"].shares == pytest.approx(shares, abs=1e-6)

    changed = TABLE.copy()
    changed.loc[test, ["age", "ward", "dose"]] = 1000, "only in test", np.nan
    other = opened(changed)
    assert other.task == clean.task
    assert torch.equal(other.examples("train")[0], clean.examples("train")[0])
    validation = opened(changed, evaluate_on="validation").examples("evaluate")[0]
    assert torch.equal(validation, opened(CLEAN, evaluate_on="validation").examples("evaluate")[0])


def test_a_profile_names_no_value_of_a_single_row(opened):
    table = opened(TABLE.assign(name=[f"person {row}" for row in TABLE.index]))
    assert "person" not in repr(table.data.surveys())


def test_codes_thresholds_and_more_classes(opened):
    task = opened(TABLE.assign(code=TABLE["age"] % 3), categorical="code", label="ward").task
    assert (task.labels, task.table.columns["code"].values) == (["a", "b", "c"], ["0", "1", "2"])
    table = opened(CLEAN, label="age", label_threshold=60)
    assert table.task.labels == ["age <= 60", "age > 60"]
    assert (
        sum(table.examples(split)[1].sum() for split in ("train", "evaluate"))
        == (TABLE["age"] > 60).sum()
    )


def test_groups_are_the_combinations_with_the_label(opened):
    table = opened(CLEAN, group_by="sex,age:50", drop_columns="sex")
    assert table.task.groups[:2] == ["ill, sex=F, age=under 50", "ill, sex=F, age=50 or more"]
    assert "sex" not in table.task.table.columns
    groups = torch.cat([table.examples(split)[2] for split in ("train", "evaluate")])
    expected = TABLE.groupby(["outcome", "sex", TABLE["age"] >= 50]).size()
    assert groups.bincount().tolist() == expected.tolist()


ODD_SITES = "Tiny,30,1,F,a,,well\nTiny,80,1,M,a,,ill\nTiny,50,1,M,b,,ill\nTypo,30,1,F,a,,well\n"
ODD_SITES += "Healthy,30,1,F,a,,well\n" * 30 + "North,30,1,F,a,,?\n,30,1,F,a,,ill\n"


def test_a_dry_run_says_what_was_understood_and_its_schema_changes_nothing(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text(CLEAN + ODD_SITES)
    words = ["run", "--dataset=table", "--data=t.csv", "--label=outcome", "--client-column=site"]
    words += ["--accept=lost-site:Typo,other-scale,other-codes"]
    assert main([*words, "--dry-run", "--save-schema", "s.toml"]) == 0
    printed = capsys.readouterr().out
    for text in (
        "Sites (5): Healthy, North, Süd, Tiny, West End",
        "Labels (2): ill, well",
        "Left out rows without a label: 1",
        "Left out rows without a site: 1",
        "Site Typo",
        "train on only one label: Healthy",
    ):
        assert text in printed
    assert re.search(r"seen +date", printed) and re.search(r"Healthy +0\+0 +24\+6\*", printed)
    assert {path.name for path in tmp_path.iterdir()} == {"t.csv", "s.toml"}
    assert Opened(
        "t.csv", schema_file="s.toml", accept="lost-site,other-scale,other-codes"
    ) == Opened("t.csv", accept="lost-site,other-scale,other-codes")
    assert main([*words, "--save-schema", "t.csv"]) == 2


@pytest.mark.parametrize("method", ["lipfed", "fairfed"])
def test_odd_sites_train_and_small_cells_do_not_decide(method, tmp_path, no_engine):
    (tmp_path / "t.csv").write_text(saved(patients(1500)) + ODD_SITES)
    run = lipfed_flwr.run(
        **BASE,
        data=tmp_path / "t.csv",
        group_by="sex",
        accept="lost-site,other-scale,other-codes",
        method=method,
        rounds=5,
        out=tmp_path / "run",
    )
    judged = run.subgroups.query("judged")
    assert set(judged["client"]) == {"North", "Süd", "West End"}
    assert run.metrics["worst_subgroup_tpr"] == judged["tpr"].min()
    assert "Too small to judge" in str(run)


def test_fairfed_without_its_two_parts_is_fedavg(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    settings = BASE | {"data": tmp_path / "t.csv", "group_by": "sex", "rounds": 3}
    fedavg = final_model(tmp_path, **settings, method="fedavg")
    plain = {"method": "fairfed", "fairfed_reweigh": False}
    assert distance(fedavg, final_model(tmp_path, **settings, **plain, fairfed_beta=0)) < 1e-7
    assert distance(fedavg, final_model(tmp_path, **settings, **plain)) > 1e-5
    joined = {"method": "fairfed+lipfed", "model": "my_model:residual_mlp", "fraction_fit": 0.67}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CHECKOUT / "docs/examples")
        assert final_model(tmp_path, **settings, **joined)["block.0.running_var"].min() > 0


def test_predict_agrees_with_scikit_learn_and_reads_any_form(tmp_path, capsys, no_engine):
    table, new = patients(3000), patients(200, seed=1).drop(columns=["outcome", "site"])
    table.to_csv(tmp_path / "t.csv", index=False)
    run = lipfed_flwr.run(
        **BASE, data=tmp_path / "t.csv", method="fedavg", out=tmp_path / "run", quiet=True
    )
    predicted = run.predict(new)
    oracle = LogisticRegression().fit(table[["age"]], table["outcome"])
    assert np.abs(predicted["p(ill)"] - oracle.predict_proba(new[["age"]])[:, 0]).mean() < 0.04

    new.iloc[:, ::-1].to_csv(tmp_path / "new.csv", index=False, sep=";", decimal=",")
    assert main(["predict", str(run.path), str(tmp_path / "new.csv")]) == 0
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(printed) == ["row", "prediction", "p(ill)", "p(well)"]
    printed["row"] -= 1  # the header is line 1
    pd.testing.assert_frame_equal(printed, predicted, atol=1e-5, check_dtype=False)

    assert len(run.predict(new[:1].assign(ward="new wing"))) == 1
    assert "Values of 'ward' that the model does not know" in capsys.readouterr().err
    with pytest.raises(InputError, match="no column 'age'"):
        run.predict(new.drop(columns="age"))


@pytest.mark.parametrize(
    ("usual", "odd", "rows"), [("{}", "x", 8), ("2020-01-0{}", "1e90", 30)], ids=["text", "huge"]
)
def test_one_site_with_another_kind_of_cell_is_refused(usual, odd, rows, opened):
    lines = [f"a,{n % 2},{usual.format(1 + n % 3)}" for n in range(90)]
    lines += [f"b,{n % 2},{odd}" for n in range(rows)]
    with pytest.raises(InputError, match=rf"'seen'.*{odd}"):
        opened("\n".join(["site,outcome,seen", *lines]))
