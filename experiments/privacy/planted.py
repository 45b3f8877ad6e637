"""A membership test on one run, after Steinke, Nasr and Jagielski (2023).

Each planted record has a feature of its own, and is in the training data by the toss of a coin. The
test guesses "in" where the final model has the largest weights for those features, and "out" where it
has the smallest. More right guesses than a given epsilon allows refute that epsilon.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import optimize, special, stats
from torch.utils.data import TensorDataset

import lipfed_flwr
from experiments.common.paths import RESULTS
from lipfed_flwr.api.simulate import simulate
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.types import Floats, Marks

PLANTED, DELTA, SHARES_GUESSED = 2000, 1e-5, (0.05, 0.2, 1)
# So small a learning rate that every planted record's gradient stays at the clip.
RUN = {"method": "fedavg", "model": "logistic", "rounds": 5, "batch_size": 128, "momentum": 0}
RUN |= {"learning_rate": 1e-3, "weight_decay": 0, "server_momentum": 0, "schedule": "constant"}
IS_IN = np.random.default_rng(0).random(PLANTED) < 0.5


def one_site() -> list[dict[str, TensorDataset]]:
    """The records that are not planted are all but blank, and the first 100 of them are scored."""
    blank, planted = torch.arange(300), 30 * torch.eye(PLANTED)[IS_IN]
    features = torch.cat([1e-9 * blank[:, None].expand(-1, PLANTED), planted])
    labels = torch.cat([blank % 2, torch.ones(len(planted), dtype=torch.int64)])
    sides = {"train": slice(100, None), "test": slice(100)}
    return [{side: TensorDataset(features[rows], labels[rows]) for side, rows in sides.items()}]


def scores(epsilon: float | None, seed: int) -> Floats:
    budget = (
        {"dp_model_epsilon": 0.95 * epsilon, "dp_total_epsilon": epsilon / 20} if epsilon else {}
    )
    with tempfile.TemporaryDirectory() as folder:
        given = {"dataset": "experiments.privacy.planted:one_site", "out": Path(folder, "run")}
        run = resolve_settings(RUN | budget | given | {"seed": seed, "engine": "local"})
        if error := simulate([run], Console.for_user(quiet=True), False, reports=False)[0]:
            raise error
        weights = next(lipfed_flwr.load(run.folder).model.parameters()).detach().numpy()
    return weights[1] - weights[0]


def lower_bound(found: Floats, is_in: Marks) -> float:
    """Return the largest epsilon that the guesses refute, at 95% over all `SHARES_GUESSED`."""
    ordered, bounds = is_in[np.argsort(found)], [0.0]
    for each in (int(share * len(found) / 2) for share in SHARES_GUESSED):
        guesses = 2 * each, int((~ordered[:each]).sum() + ordered[-each:].sum()), len(found)
        if _excess_chance(0, *guesses) < 0:
            bounds.append(optimize.brentq(_excess_chance, 0, 30, args=guesses))
    return max(bounds)


def _excess_chance(epsilon: float, guesses: int, right: int, planted: int) -> float:
    """A bound on the chance of so many right guesses under (epsilon, delta), less the test's level."""
    binomial, below = stats.binom(guesses, special.expit(epsilon)), np.arange(1, right + 1)
    nearby = np.max(binomial.pmf(right - below).cumsum() / below, initial=0)
    return float(binomial.sf(right - 1) + 2 * planted * DELTA * nearby - 0.05 / len(SHARES_GUESSED))


def gaussian_estimate(found: Floats, is_in: Marks) -> float:
    """Return the epsilon of a Gaussian mechanism that sets the two kinds of record as far apart."""
    shift = (found[is_in].mean() - found[~is_in].mean()) / found[~is_in].std()

    def excess_delta(epsilon: float) -> float:
        upper, lower = (stats.norm.cdf(side * shift / 2 - epsilon / shift) for side in (1, -1))
        return float(upper - np.exp(epsilon) * lower - DELTA)

    return float(optimize.brentq(excess_delta, 0, 100))


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilons", nargs="+", type=float, default=[1, 3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options, rows = parser.parse_args(words), []
    for epsilon in (*options.epsilons, None):
        for seed in range(options.seeds):
            found = scores(epsilon, seed)
            row = {"epsilon": epsilon, "seed": seed, "lower_bound": lower_bound(found, IS_IN)}
            rows.append(row | {"estimate": epsilon and gaussian_estimate(found, IS_IN)})
    print(table := pd.DataFrame(rows).round(2))
    table.to_csv(options.results / "privacy-planted.csv", index=False)


if __name__ == "__main__":
    main()
