"""The same small studies through each interface. Run it on a quiet machine.

    python -m experiments.benchmarks.interfaces [--work text] [--only command,python]

Each study has three sites, from the data in $LIPFED_DATA_DIR. `python` is a second call in one
process, as in a notebook. `nodes` is from `flwr run` to the report, with the nodes already running.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import lipfed_flwr
from experiments.common.local_deployment import LocalDeployment
from experiments.common.measuring import LIPFED, add_row
from experiments.common.paths import RESULTS

Study = dict[str, Any]
_TABLE: Study = {"dataset": "table", "label": "mort"}
_PRIVATE: Study = {"dp_model_epsilon": 2.0, "dp_total_epsilon": 1.0, "schema_file": "schema.toml"}
_SCHEMA = 'labels = ["0", "1"]\n[columns]\nage = { type = "number", range = [0, 100] }\n'
WORK: dict[str, Study] = {
    "lipfed": _TABLE,
    "mixed": _TABLE | {"method": "mixed+adapt"},
    "private": _TABLE | _PRIVATE,
    "text": {"dataset": "table", "label": "positive", "text_column": "sentence"},
    "speech": {"dataset": "audio", "rounds": 2, "local_epochs": 1},
}


def write_sites(work: str, folder: Path) -> None:
    source = Path(os.environ["LIPFED_DATA_DIR"])
    if work == "speech":
        for speaker in sorted((source / "spoken-digits").iterdir())[:3]:
            shutil.copytree(speaker, folder / speaker.name)
        return
    folder.mkdir()
    name, column = ("sentences", "source") if work == "text" else ("impact", "name")
    rows = pd.read_csv(source / name / f"{name}.csv", dtype=str, na_filter=False)
    for site in rows[column].value_counts().index[:3]:
        own = rows[rows[column] == site].drop(columns=[column, "type"], errors="ignore")
        own.to_csv(folder / f"{site}.csv", index=False)


def seconds_of(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return time.monotonic() - start


def as_process(program: list[str], study: Study) -> float:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in study.items()]
    words = [*program, *flags]
    return seconds_of(partial(subprocess.run, words, check=True, stdout=subprocess.DEVNULL))


def in_python(study: Study) -> float:
    lipfed_flwr.run(**study | {"out": f"{study['out']}-first"}, quiet=True)
    return seconds_of(partial(lipfed_flwr.run, **study, quiet=True))


def on_nodes(study: Study) -> float:
    study = dict(study)
    sites = {each.stem: each for each in study.pop("data").iterdir()}
    del study["data_dir"]
    with LocalDeployment(Path(f"{study['out']}-machines"), list(sites)) as lab:
        for name, data in sites.items():
            lab.add_site(name, data, study)
            lab.register(name)
        lab.pin_roster(list(sites))
        for name in sites:
            lab.start_node(name)
        for name in sites:
            lab.wait_until(lambda name=name: "SuperNode ID" in lab.log(name), name)
        return seconds_of(lambda: lab.start_run(study).wait(600))


_THROUGH_FLWR = [sys.executable, "-m", "experiments.benchmarks.through_flwr"]
INTERFACES: dict[str, Callable[[Study], float]] = {
    "command": partial(as_process, [*LIPFED, "run"]),
    "python": in_python,
    "flwr-run": partial(as_process, _THROUGH_FLWR),
    "nodes": on_nodes,
}


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", default=",".join(WORK))
    parser.add_argument("--only", default=",".join(INTERFACES))
    parser.add_argument("--csv", type=Path, default=RESULTS / "interfaces.csv", help="to add to")
    options = parser.parse_args(words)
    for work in options.work.split(","):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            write_sites(work, folder / "sites")
            study = WORK[work] | {"data": folder / "sites"}
            if "schema_file" in study:
                study["schema_file"] = folder / study["schema_file"]
                study["schema_file"].write_text(_SCHEMA)
            for name in options.only.split(","):
                own = {"out": folder / name, "data_dir": folder / f"{name}-cache"}
                seconds = INTERFACES[name](study | own)
                accuracy = lipfed_flwr.load(own["out"]).metrics["accuracy"]
                row = {"work": work, "interface": name, "seconds": seconds, "accuracy": accuracy}
                add_row(options.csv, row)


if __name__ == "__main__":
    main()
