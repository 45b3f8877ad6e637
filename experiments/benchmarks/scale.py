"""Large tables and many clients. Run it on a quiet machine.

    python -m experiments.benchmarks.scale FOLDER [--work rows-tenth,codes]

FOLDER has ACSIncome as one CSV file per state, with the label PINCP. MNIST must lie in
`$LIPFED_DATA_DIR`.
"""

import argparse
import resource
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import lipfed_flwr
from experiments.common.measuring import LIPFED, add_row, peak_gb, watch
from experiments.common.paths import RESULTS

CLIENTS = {"100-clients": 100, "1000-clients": 1000}
WORK = ("rows-tenth", "rows-whole", "small-files", "codes", *CLIENTS)
SMALL_FILES, CODES, ROWS_WITH_CODES = 1000, 1000, 100_000


def prepare(work: str, states: Path, folder: Path) -> list[str]:
    """Write the work's data into `folder`, and return its settings."""
    if work in CLIENTS:
        words = "--dataset=mnist --method=fedavg --divide-test --local-epochs=1 --rounds=4"
        return [*words.split(), f"--num-clients={CLIENTS[work]}"]
    table = ["--dataset=table", "--label=PINCP"]
    if work == "rows-whole":
        return [*table, f"--data={states}"]
    table.append(f"--data={folder}")
    tenths = {file.name: pd.read_csv(file)[::10] for file in sorted(states.glob("*.csv"))}
    rows = pd.concat(tenths.values())
    if work == "small-files":
        files = {f"{site}.csv": rows[site::SMALL_FILES] for site in range(SMALL_FILES)}
        table.append("--dry-run")
    elif work == "codes":
        rows, random = rows[:ROWS_WITH_CODES], np.random.default_rng(0)
        codes = {f"code{n}": random.integers(CODES, size=len(rows)) for n in range(5)}
        files = {f"{site}.csv": rows.assign(**codes)[site::10] for site in range(10)}
        table.append(f"--categorical={','.join(codes)}")
    else:
        files = tenths
    for name, part in files.items():
        part.to_csv(folder / name, index=False)
    return table


def measure(settings: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w") as printed:
        before = _cpu_seconds()
        samples = watch([*LIPFED, "run", *settings, f"--out={out}"], printed, every=1)
        row = {"seconds": samples[-1][0], "peak_gb": peak_gb(samples)}
        if "--dry-run" in settings:  # Ray's processes would not be counted, but this starts none
            return row | {"cpu_seconds": _cpu_seconds() - before}
        run = lipfed_flwr.Run(out)
        seconds, accuracy = run.rounds["seconds"].median(), run.metrics["accuracy"]
        return row | {"round_seconds": seconds, "accuracy": accuracy}


def _cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="one CSV file per state")
    parser.add_argument("--work", default=",".join(WORK))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--csv", type=Path, default=RESULTS / "scale.csv", help="to add rows to")
    options = parser.parse_args(words)
    for work in options.work.split(","):
        with tempfile.TemporaryDirectory() as folder:
            settings = prepare(work, options.folder.absolute(), Path(folder))
            for _ in range(options.turns):
                add_row(options.csv, {"work": work, **measure(settings)})


if __name__ == "__main__":
    main()
