"""How often the checks stop sound data, and how often they find a fault that was put in.

    python -m experiments.sites.false_stops

Each made-up federation has 2 to 30 sites of 30 to 1,000 rows. The sites really differ: in their
patients' age, in the level and spread of each measurement, in their categories and in the outcome.
"""

import argparse
from collections import Counter

import numpy as np
import pandas as pd

from lipfed_flwr.config.resolve import core_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.problems import StopError
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.tables.frames import takes_frames


def site_rows(random: np.random.Generator, name: str, rows: int) -> pd.DataFrame:
    def level(spread: float) -> float:
        return random.normal(0, spread)

    age = random.normal(60 + level(6), 15 * np.exp(level(0.2)), rows).clip(18, 99).round()
    crp = random.lognormal(2.5 + level(0.3), 0.8, rows).round(1)
    table = {
        "site": name,
        "age": age,
        "crp": crp,
        "weight": random.normal(78 + level(4), 15, rows).round(1),
        "base_excess": random.normal(level(1), 4, rows).round(),
        "cost": (random.lognormal(7, 2, rows) * (random.random(rows) < 0.1)).round(),
        "visits": random.poisson(0.5 * np.exp(level(0.4)), rows),
        "rare": (random.random(rows) < 0.02 * np.exp(level(0.7))).astype(int),
        "sex": random.choice(["F", "M"], rows, p=random.dirichlet([20, 20])),
        "stage": random.choice([1, 2, 3, 4], rows, p=random.dirichlet([8, 6, 4, 2])),
        "job": [f"j{code % 60}" for code in random.zipf(1.4, rows)],
    }
    odds = np.exp(level(0.5) - 0.7 + np.exp(level(0.3)) * ((age - 60) / 18 + np.log(crp + 1) - 2.6))
    return pd.DataFrame(table | {"died": (random.random(rows) < odds / (1 + odds)).astype(int)})


def federation(seed: int) -> pd.DataFrame:
    """The first site, on which faults are tried, has 300 rows."""
    random = np.random.default_rng(seed)
    sizes = np.geomspace(30, 1000)[random.integers(50, size=random.choice([1, 2, 4, 9, 29]))]
    sites = [site_rows(random, f"s{k}", int(rows)) for k, rows in enumerate([300, *sizes])]
    return pd.concat(sites, ignore_index=True)


FAULTS = {
    "other-scale": ("weight", lambda values: values * 2.2),
    "other-codes": ("sex", lambda values: values.map({"F": "female", "M": "male"})),
    "missing-code": ("crp", lambda values: values.mask(values.index % 30 == 0, -999)),
    "reversed-labels": ("died", lambda values: 1 - values),
}


@takes_frames
def stops(**settings: object) -> set[str]:
    given = {"dataset": "table", "label": "died", "client_column": "site"} | settings
    try:
        open_data(core_settings(given), Console.for_user(quiet=True)).task()
    except StopError as error:
        return {problem.code for problem in error.problems}
    return set()


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--federations", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    options, stopped, found = parser.parse_args(argv), 0, Counter[str]()
    for number in range(options.federations):
        table = federation(options.first_seed + number)
        if codes := stops(data=table):
            stopped += 1
            print(f"Federation {options.first_seed + number} was stopped: {', '.join(codes)}")
        code = list(FAULTS)[number % len(FAULTS)]
        column, change = FAULTS[code]
        table[column] = table[column].mask(table["site"] == "s0", change(table[column]))
        found[code] += code in stops(data=table)
    shares = {code: found[code] * len(FAULTS) / options.federations for code in FAULTS}
    shares["false stops"] = stopped / options.federations
    print(", ".join(f"{name}: {share:.1%}" for name, share in shares.items()))
    return shares


if __name__ == "__main__":
    main()
