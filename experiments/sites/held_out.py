"""Leaving out each of IMPACT's 15 studies: against R's figures, and a scikit-learn loop's time.

    python -m experiments.sites.held_out [--repeats N]

The data lies in $LIPFED_DATA_DIR.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd

from lipfed_flwr.config.resolve import default_data_dir

DATA = Path(default_data_dir(), "impact")
RUN = "run --label mort --client-column name --drop-columns type --method regression"
LOOP = """
import sys, pandas
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
rows = pandas.read_csv(sys.argv[1], keep_default_na=False)
x, y = pandas.get_dummies(rows.drop(columns=["name", "type", "mort"])), rows["mort"]
for site in rows["name"].unique():
    own = rows["name"] == site
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[~own], y[~own])
    print(site, roc_auc_score(y[own], model.predict_proba(x[own])[:, 1]))
"""
IN_R = {"auc": "auc", "calibration_slope": "slope", "calibration_intercept": "intercept"}


def seconds(*words: object) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, file, times = parser.parse_args().repeats, DATA / "impact.csv", []
    with TemporaryDirectory() as folder:
        for turn in range(repeats):
            out = Path(folder, str(turn))
            words = [*RUN.split(), "--hold-out-sites=each", "--data", file, "--out", out]
            times.append((seconds("-m", "lipfed_flwr", *words), seconds("-c", LOOP, file)))
        ours = pd.read_csv(out / "sites.csv").pivot(
            index="client", columns="metric", values="value"
        )
    each, loop = map(median, zip(*times, strict=True))
    print(f"each: {each:.1f} s, scikit-learn: {loop:.1f} s, ratio {each / loop:.2f}")
    theirs = pd.read_csv(DATA / "r/left_out_sites.csv", index_col="site")
    for metric, name in IN_R.items():
        print(f"{metric} is within {(ours[metric] - theirs[name]).abs().max():.4f} of R.")


if __name__ == "__main__":
    main()
