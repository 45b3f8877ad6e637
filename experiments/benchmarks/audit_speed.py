"""Time `lipfed audit` on a million rows at 50 sites, against pandas and scikit-learn.

    python -m experiments.benchmarks.audit_speed

Both are whole processes that read the same CSV file. The other one computes the figures of each site
without intervals. Run it on a quiet machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

SITES = 50
PLAIN = """
import sys
import pandas as pd
from sklearn import metrics

for site, rows in pd.read_csv(sys.argv[1]).groupby("site"):
    true, predicted = rows["died"], rows["risk"] >= 0.5
    print(
        metrics.accuracy_score(true, predicted),
        metrics.balanced_accuracy_score(true, predicted),
        metrics.roc_auc_score(true, rows["risk"]),
        metrics.recall_score(true, predicted),
        metrics.recall_score(true, predicted, pos_label=0),
        metrics.precision_score(true, predicted),
        true.sum() / rows["risk"].sum(),
    )
"""


def write_scores(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    site, died = random.integers(SITES, size=rows), random.random(rows) < 0.3
    risk = expit(random.normal(2.0 * died - 1.5 + site / 100, 1.4))
    names = np.array([f"Hospital {index}" for index in range(SITES)])
    table = pd.DataFrame({"site": names[site], "died": died.astype(int), "risk": risk})
    table.to_csv(path, index=False)


def seconds(*words: object) -> tuple[float, float]:
    """Return the wall and the CPU time of a Python process."""
    start, cpu = time.monotonic(), sum(os.times()[2:4])
    subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start, sum(os.times()[2:4]) - cpu


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(words)
    with tempfile.TemporaryDirectory() as folder:
        write_scores(file := Path(folder, "scores.csv"), options.rows)
        audit = ["-m", "lipfed_flwr", "audit", file, "--label=died", "--client-column=site"]
        times = [
            (
                seconds("-c", PLAIN, file),
                seconds(*audit, "--score=risk", f"--out={folder}/{repeat}"),
            )
            for repeat in range(options.repeats)
        ]
    for kind, (plain, ours) in zip(("wall", "CPU"), np.median(times, axis=0).T, strict=True):
        print(f"{kind}: audit {ours:.1f} s, scikit-learn {plain:.1f} s")


if __name__ == "__main__":
    main()
