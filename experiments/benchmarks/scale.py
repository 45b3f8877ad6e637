"""Large tables and many clients, through each contender in turns. Run it on a quiet machine.

    python -m experiments.benchmarks.scale FOLDER [--work 1000-clients] [--only ours,pfl]

FOLDER has ACSIncome as one CSV file per state, with the label PINCP. The peers know only the works
that end in `clients`, and pfl must be installed. `--earlier` names a checkout of an earlier version,
which the contenders `earlier` and `earlier-ray` run.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import lipfed_flwr
from experiments.common.measuring import LIPFED, add_row, peak_gb, watch
from experiments.common.paths import RESULTS

CLIENTS, ROWS_EACH = {"100-clients": 100, "1000-clients": 1000}, 60
WORK = ("bare", "rows-tenth", "rows-whole", "codes", *CLIENTS)
CODES, ROWS_WITH_CODES = 1000, 100_000
PEERS = {"pfl": "with_pfl", "flower-cached": "stock_flower"}


def prepare(work: str, states: Path, folder: Path) -> list[str]:
    """Write the work's data into `folder`, and return its settings."""
    table = ["--dataset=table", "--label=PINCP"]
    if work in ("bare", "rows-whole"):
        return [] if work == "bare" else [*table, f"--data={states}"]
    files = {file.name: pd.read_csv(file)[::10] for file in sorted(states.glob("*.csv"))}
    rows = pd.concat(files.values())
    if work in CLIENTS:
        rows = rows.sample(ROWS_EACH * CLIENTS[work], random_state=0)
        rows["PINCP"] = pd.factorize(rows.pop("PINCP"), sort=True)[0]
        rows["site"] = np.arange(len(rows)) % CLIENTS[work]
        rows.to_csv(folder / "all.csv", index=False)
        return [*table, f"--data={folder}/all.csv", "--client-column=site"]
    if work == "codes":
        rows, random = rows[:ROWS_WITH_CODES], np.random.default_rng(0)
        codes = {f"code{n}": random.integers(CODES, size=len(rows)) for n in range(5)}
        files = {f"{site}.csv": rows.assign(**codes)[site::10] for site in range(10)}
        table.append(f"--categorical={','.join(codes)}")
    for name, part in files.items():
        part.to_csv(folder / name, index=False)
    return [*table, f"--data={folder}"]


def measure(name: str, settings: list[str], data: Path, earlier: Path | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as printed:
        if name in PEERS:
            words = ["env", f"BENCHMARK_TABLE={data}/all.csv", sys.executable, "-m"]
            words.append(f"experiments.benchmarks.peers.{PEERS[name]}")
        else:
            words = ["env", "-C", str(earlier)] if name.startswith("earlier") else []
            words += [*LIPFED, "run", *settings, f"--out={out}"]
            words += ["--engine=ray"] if name.endswith("-ray") else []
        samples = watch(words, printed, every=1)
        printed.seek(0)
        last = printed.read().split()[-1:]
        accuracy = float(*last) if name in PEERS else lipfed_flwr.Run(out).metrics["accuracy"]
        return {"seconds": samples[-1][0], "peak_gb": peak_gb(samples), "accuracy": accuracy}


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="one CSV file per state")
    parser.add_argument("--work", default=",".join(WORK))
    parser.add_argument("--only", default="ours", help=f"of ours,ours-ray,{','.join(PEERS)}")
    parser.add_argument("--earlier", type=Path)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--csv", type=Path, default=RESULTS / "scale.csv", help="to add rows to")
    options = parser.parse_args(words)
    for work in options.work.split(","):
        with tempfile.TemporaryDirectory() as folder:
            settings = prepare(work, options.folder.absolute(), Path(folder))
            for name in options.only.split(",") * options.turns:
                row = measure(name, settings, Path(folder), options.earlier)
                add_row(options.csv, {"work": work, "contender": name, **row})


if __name__ == "__main__":
    main()
