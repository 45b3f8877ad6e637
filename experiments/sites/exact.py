"""`regression` and `mixed` against R, against fitting pooled or alone, and against the clock.

    python -m experiments.sites.exact r | losses [DATA ...] | speed

The data lies in $LIPFED_DATA_DIR.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss

from experiments.common.profiles import REAL_SITES
from lipfed_flwr.api.results import Run
from lipfed_flwr.api.simulate import simulate
from lipfed_flwr.config.resolve import default_data_dir, resolve_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.data.loading import open_data

DATA, QUIET = Path(default_data_dir()), Console.for_user(quiet=True)
SPLITS = {"heart": 20, "ist": 5, "gusto": 5, "impact": 5, "acs": 5}
STATES = ("DE", "HI", "ID", "ME", "MT", "NE", "NH", "NM", "RI", "WV")
POOLED_SCRIPT = """
import glob, sys, pandas
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
rows = pandas.concat(map(pandas.read_csv, sorted(glob.glob(sys.argv[1] + "/*.csv"))))
x, new_x, y, new_y = train_test_split(rows.drop(columns="PINCP"), rows["PINCP"], test_size=0.2)
print(make_pipeline(StandardScaler(), LogisticRegression()).fit(x, y).score(new_x, new_y))
"""


def fitted(name: str, folder: Path, **own: object) -> Run:
    if name == "acs":
        (data := folder / "states").mkdir(exist_ok=True)
        for file in (DATA / "income_by_state").glob("*.csv"):
            if file.stem[:2].upper() in STATES:
                (data / file.name).write_bytes(file.read_bytes())
        given = {"data": data, "label": "PINCP", "categorical": "COW,MAR,RELP,RAC1P"}
    else:
        given = REAL_SITES[name] | {"data": DATA / REAL_SITES[name]["data"], "class_weight": "none"}
    out = folder / "-".join(map(str, [name, *own.values()]))
    [error] = simulate([resolve_settings(given | own | {"out": out})], QUIET, False, reports=False)
    if error:
        raise error
    return Run(out)


def off_from_r(method: str, folder: Path) -> float:
    """Return the largest relative difference in an estimate, an error or the sites' spread."""
    run = fitted("impact", folder, method=method, mixed_slopes=False, test_fraction=0)
    name, ours = "glm" if method == "regression" else "glmer", run.coefficients
    known = pd.read_csv(DATA / "impact/r/coefficients.csv", index_col="term")
    theirs = known.loc[ours["term"].str.replace("=", "").str.replace("(i", "(I")]
    ratios = ours[["estimate", "se"]].to_numpy() / theirs[[name, f"{name}_se"]].to_numpy()
    spread = run.summary["fit"]["site_intercept_sd"] / known.loc["site_sd", name]
    return float(np.nanmax(abs(np.append(ratios, spread) - 1)))


def against_r(folder: Path) -> None:
    for method in ("regression", "mixed"):
        print(f"{method} is within {off_from_r(method, folder):.4%} of R.")


def ridge(features: np.ndarray, labels: np.ndarray) -> LogisticRegressionCV:
    """The baselines get the same features, and choose their ridge on their training rows."""
    choice = {"Cs": np.geomspace(1e-3, 100, 6), "cv": 5, "scoring": "neg_log_loss"}
    kind = {"solver": "newton-cholesky", "l1_ratios": [0], "use_legacy_attributes": False}
    return LogisticRegressionCV(**choice, **kind).fit(features.astype(float), labels)


def site_losses(name: str, seed: int, folder: Path) -> list[dict]:
    run = fitted(name, folder, method="mixed", seed=seed)
    data, models = open_data(resolve_settings(run.settings), QUIET), run._predictor(QUIET)

    def rows(client: int, split: str) -> tuple[np.ndarray, np.ndarray]:
        examples = data.examples(run.task, client, split)
        return examples.features(np.arange(len(examples)), None), examples.labels

    training = [rows(client, "train") for client in range(len(run.task.clients))]
    pooled, found = ridge(*map(np.concatenate, zip(*training, strict=True))), []
    local = (
        fitted(name, folder, method="local", seed=seed)._predictor(QUIET)
        if name == "heart"
        else None
    )
    for client, site in enumerate(run.task.clients):
        features, labels = rows(client, "evaluate")
        sites = np.full(len(labels), site, dtype=object)
        risks = {
            "mixed": models.apply(features, sites)[0],
            "pooled": pooled.predict_proba(features),
        }
        risks["alone"] = ridge(*training[client]).predict_proba(features)
        row = {kind: log_loss(labels, each, labels=[0, 1]) for kind, each in risks.items()}
        for kind, each in {"mixed": models, "local": local}.items() if local else ():
            row[f"accuracy of {kind}"] = (each.apply(features, sites)[1] == labels).mean()
        found.append(row | {"site": site, "rounds": len(run.rounds)})
    return found


def losses(names: list[str], folder: Path) -> None:
    for name in names or SPLITS:
        rows = [row for seed in range(SPLITS[name]) for row in site_losses(name, seed, folder)]
        means = pd.DataFrame(rows).groupby("site").mean()
        excess = means["mixed"] / means[["pooled", "alone"]].min(axis=1) - 1
        print(f"{name}: {(excess <= 0.01).sum()} of {len(means)} sites are within 1%.")
        print(means.mean().round(4).to_dict(), excess[excess > 0.01].round(3).to_dict())


def speed(folder: Path) -> None:
    data = DATA / "income_by_state"
    for turn in range(3):
        ours = [
            "-m",
            "lipfed_flwr",
            "run",
            "--method=regression",
            "--label=PINCP",
            f"--data={data}",
        ]
        ours.append(f"--out={folder / str(turn)}")
        for name, words in (("regression", ours), ("scikit-learn", ["-c", POOLED_SCRIPT, data])):
            start = time.monotonic()
            subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
            print(f"{name}: {time.monotonic() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["r", "losses", "speed"])
    parser.add_argument("data", nargs="*", metavar="DATA", help=f"Of {', '.join(SPLITS)}.")
    given = parser.parse_args()
    parts = {"r": against_r, "losses": lambda folder: losses(given.data, folder), "speed": speed}
    with TemporaryDirectory() as folder:
        parts[given.part](Path(folder))


if __name__ == "__main__":
    main()
