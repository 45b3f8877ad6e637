"""Put each of some GUSTO-I patients in a table three times, and see what runs report.

Each run's sensitivity on its own test rows stands beside that on the patients who are not in the table.
"""

import argparse
from pathlib import Path

import pandas as pd

import lipfed_flwr

SETTINGS = {"dataset": "table", "label": "day30", "client_column": "site", "method": "fedavg"}
TRAINING = {"model": "mlp", "local_epochs": 3, "learning_rate": 0.1, "engine": "local"}
WAYS = {"as-different-people": {"accept": "same-person", "drop_columns": "patient"}, "default": {}}


def measure(table: pd.DataFrame, out: Path, patients: int, rounds: int, seeds: int) -> pd.DataFrame:
    table = table.assign(site=table["regl"] % 2, patient=table.index).drop(columns="regl")
    seen = table.sample(patients, random_state=0)
    repeated, unseen = pd.concat([seen] * 3), table.drop(seen.index)
    rows = []
    for setting, given in WAYS.items():
        for seed in range(seeds):
            own = given | {"seed": seed, "out": out / f"{setting}-{seed}"}
            run = lipfed_flwr.run(
                data=repeated, rounds=rounds, quiet=True, **SETTINGS, **TRAINING, **own
            )
            deaths = run.subgroups[run.subgroups["group"] == "1"]
            found = run.predict(unseen[unseen["day30"] == 1])["prediction"] == "1"
            rows.append(
                {
                    "setting": setting,
                    "reported": deaths["correct"].sum() / deaths["count"].sum(),
                    "unseen": found.mean(),
                    "interval_width": (deaths["high"] - deaths["low"]).mean(),
                }
            )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="GUSTO-I as CSV, with the columns regl and day30.")
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    print(measure(pd.read_csv(given.file), given.out, patients=4000, rounds=15, seeds=3).round(3))
