"""Does memory stay steady over a sweep of 30 runs?

python -m experiments.benchmarks.sweep_memory OUT
"""

import sys
import time
from pathlib import Path

import pandas as pd

from experiments.common.measuring import LIPFED, watch
from experiments.common.paths import RESULTS

if __name__ == "__main__":
    out, start = Path(sys.argv[1]), time.time()
    sweep = ["--methods", "fedavg,scaffold+lipfed", "--seeds", ",".join(map(str, range(15)))]
    short = ["--model", "logistic", "--rounds", "2", "--local-epochs", "1", "--batch-size", "300"]
    samples = watch([*LIPFED, "compare", *sweep, *short, "--quiet", "--out", str(out)])
    ends = sorted(file.stat().st_mtime - start for file in out.glob("*/*/summary.json"))
    rows = [
        {
            "after_run": run,
            "gb": round(max(gb for at, gb in samples if ends[run - 5] < at <= ends[run - 1]), 3),
        }
        for run in range(5, 31, 5)
    ]
    pd.DataFrame(rows).to_csv(RESULTS / "sweep_memory.csv", index=False)
