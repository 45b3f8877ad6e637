"""The settings that the releases document, by each way in, and the keys of a node."""

import json
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import tomli_w
from lab import Lab
from made_up import patients
from safetensors.numpy import load_file
from support import CHECKOUT, distance, flags
from users_parts import SEEN

import lipfed_flwr
from lipfed_flwr import RunError, Settings
from lipfed_flwr.cli import main

pytestmark = pytest.mark.usefixtures("no_reports")
WATCHER = "users_parts:Watcher"
PATHS = {"out", "data"}
TABLE = tomllib.loads(f"""
dataset = "table"
method = "lipfed+{WATCHER}"
seed = 3
out = "run"
data = "patients.csv"
label = "age"
label-threshold = 55.0
client-column = "site"
drop-columns = "outcome"
group-by = "sex"
rounds = 1
learning-rate = 0.02
lipfed-one-sided = true
tolerance = 0.07
device = "cpu"
""")
SAMPLE = {"method": WATCHER, "model": "logistic", "rounds": 1, "device": "cpu", "out": "run"}
SAMPLE |= {"num-clients": 2, "local-epochs": 1, "batch-size": 1024, "dp-total-epsilon": 50.0}


@pytest.fixture(autouse=True)
def data(as_a_user):
    patients(60).drop(columns="seen").to_csv("patients.csv", index=False)


def keywords(given):
    return {name.replace("-", "_"): value for name, value in given.items()}


def attributes(settings, names):
    """Return a `Settings` as a run's file would have it."""
    assert isinstance(settings, Settings)
    values = {name: getattr(settings, name.replace("-", "_")) for name in names}
    assert all(value != "auto" for name, value in values.items() if name != "device")
    return {name: "auto" if value is None else value for name, value in values.items()}


def assert_has(found, expected):
    expected = {
        n: str(Path(v).absolute()) if n in PATHS and v != "auto" else v for n, v in expected.items()
    }
    assert {n: (found[n], type(found[n])) for n in expected} == {
        n: (v, type(v)) for n, v in expected.items()
    }


def by_flags(given):
    assert main(["run", "--quiet", *flags(given)]) == 0
    return lipfed_flwr.load("run")


def by_file(given):
    Path("given.toml").write_text(tomli_w.dumps(given))
    return lipfed_flwr.run("given.toml", quiet=True)


def by_keywords(given):
    return lipfed_flwr.run(quiet=True, **keywords(given))


def by_flags_of_compare(given):
    shared = {name: value for name, value in given.items() if name not in ("method", "seed")}
    each = {"methods": given["method"], "seeds": given.get("seed", 0)}
    assert main(["compare", "--quiet", *flags(shared | each)]) == 0
    [run] = lipfed_flwr.load("run").runs.values()
    return run


def by_run_config(given):
    nodes = ({"data": given["data"], "site": site} for site in ("North", "Süd"))
    return Lab("state", *nodes).flwr_run(**given)


@pytest.mark.parametrize(
    "way", [by_flags, by_file, by_keywords, by_flags_of_compare, by_run_config]
)
def test_a_given_value_reaches_the_run_and_a_users_method(way):
    SEEN.clear()
    run = way(TABLE)
    assert run.status == "completed" and run.path.is_relative_to(Path("run").absolute())
    given = TABLE | {"out": run.path}
    if way is by_run_config:  # each node names its own data, and is told no path of the server's
        given = {name: given[name] for name in given.keys() - PATHS}
    assert_has(run.settings, given)
    assert_has(attributes(SEEN["setup"], given), given)
    assert_has(attributes(SEEN["turn"], given), given)


def test_every_documented_setting_is_still_accepted():
    """A stored run of 0.2.0 spells out all settings of that release, and so those of 0.1.0."""
    stored = tomllib.loads((CHECKOUT / "tests/formats/0.2.0/run/settings.toml").read_text("utf-8"))
    given = stored | {"data": "patients.csv", "num-clients": 3, "out": "run"}
    assert main(["run", "--dry-run", *flags(given)]) == 0
    app = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["tool"]["flwr"]["app"]
    assert given.keys() | {"resume"} <= app["config"].keys()
    assert app["components"]["serverapp"] == "lipfed_flwr.server_app:app"
    assert app["components"]["clientapp"] == "lipfed_flwr.client_app:app"


def test_a_flag_that_is_true_or_false_needs_no_value(small_sample):
    names = ["divide-test", "noise-clip", "lipfed-one-sided"]
    words = [f"--method=lipfed+{WATCHER}", "--num-clients=2", *(f"--{name}" for name in names)]
    SEEN.clear()
    assert main(["run", "--dry-run", *words]) == 0
    assert attributes(SEEN["check"], names) == dict.fromkeys(names, True)


def test_a_nodes_keys_describe_its_own_file_and_machine():
    rows = patients(40).drop(columns="site")
    one, other = rows[:20], rows[20:]
    one.to_csv("Bern.csv", index=False)
    other.to_csv("Chur.csv", index=False)
    one.to_csv("a.csv", index=False, header=False, sep=";", decimal=",", date_format="%d/%m/%Y")
    with pd.ExcelWriter("b.xlsx") as book:
        one.to_excel(book, sheet_name="old", index=False)
        other.to_excel(book, sheet_name="new", index=False)
    bern = {"site": "Bern", "data": "a.csv", "columns": ",".join(rows), "decimal": "comma"}
    bern |= {"date-order": "day-first", "dataset": "table", "device": "cpu"}
    chur = {"site": "Chur", "data": "b.xlsx", "sheet": "new", "threads": 2, "device": "cpu"}

    settings = {"dataset": "table", "label": "outcome", "method": WATCHER, "rounds": 1}
    lab = Lab("state", {"data": "Bern.csv"}, {"data": "Chur.csv"})
    plain = lab.flwr_run(out="plain", device="cpu", **settings)
    run = Lab("state", bern, chur).flwr_run(out="run", **settings)
    assert run.task.clients == ["Bern", "Chur"]
    assert distance(*(load_file(r.path / "model.safetensors") for r in (run, plain))) < 1e-6
    for node in (bern, chur):
        assert_has(
            attributes(SEEN[node["site"]], node.keys() - {"site"}),
            {n: node[n] for n in node.keys() - {"site"}},
        )


def test_a_nodes_keys_give_its_share_its_folders_and_its_limits(small_sample):
    def lab(**keys):
        nodes = [{"partition-id": k, "num-partitions": 2} | keys for k in (0, 1)]
        return Lab("unused", *nodes)

    run = lab(
        data_dir="cache", state_dir="mine", dp_limit=51, dp_limit_covers="statistics"
    ).flwr_run(**SAMPLE)
    assert SEEN["turn"].data_dir == str(Path("cache").absolute())
    ledger = json.loads(Path("mine/site-1/ledger.json").read_text())
    assert list(ledger["runs"]) == [run.summary["run_id"]] and not Path("unused").exists()
    with pytest.raises(RunError, match="dp-limit"):
        lab(state_dir="mine", dp_limit=51, dp_limit_covers="statistics").flwr_run(
            **SAMPLE | {"out": "second"}
        )
    with pytest.raises(RunError, match="mnist"):
        lab(dataset="mnist").flwr_run(**SAMPLE | {"out": "third"})
