"""Measure how often many small sites are told to differ. docs/results.md has the figures.

python -m experiments.sites.many_clients [--trials 1000] [--hide-below 10]
"""

import argparse
from functools import partial

import numpy as np

from experiments.sites.audit_targets import MIN_GAP, layout_of, measure
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.evidence import Evidence

DESIGNS = {
    "300 equal sites of 8 rows": {},
    "of 40 rows": {"rows": 40},
    "of 2 to 50 rows": {"rows": None},
    "of 40 rows, 97% right": {"rows": 40, "rate": 0.97},
    "of 8 rows, 97% right": {"rate": 0.97},
    "of 8 people with three rows": {"visits": 3},
    "30 equal sites of 8 rows": {"sites": 30},
    "30 of 40 rows": {"sites": 30, "rows": 40},
    "300 sites of 8 rows, a spread of 10 points": {"spread": 0.1},
    "of 40 rows, a spread of 5 points": {"rows": 40, "spread": 0.05},
    "of 8 rows, a tenth 30 points lower": {"drop": 0.3},
    "of 40 rows, a tenth 15 points lower": {"rows": 40, "drop": 0.15},
}


def crowd(random, fewest, sites=300, rows=8, rate=0.8, spread=0.0, drop=0.0, visits=1):
    """Sites with two labels and two sexes. A person's `visits` rows are all right or all wrong."""
    rates = np.full(sites, rate)
    if spread:
        size = rate * (1 - rate) / spread**2 - 1
        rates = random.beta(rate * size, (1 - rate) * size, sites)
    rates[: sites // 10] -= drop
    site = np.repeat(np.arange(sites), rows or random.integers(2, 51, sites))
    group, is_wrong = random.integers(4, size=len(site)), random.random(len(site)) > rates[site]
    people = np.repeat(np.arange(len(site)), visits)
    layout, columns = layout_of(sites, 2, 2), (site, group, group // 2 ^ is_wrong)
    tally = count_rows(
        layout,
        *(column[people] for column in columns),
        people=people if visits > 1 else None,
        fewest=fewest,
        with_small=True,
    )
    analysis = Analysis(Evidence(layout, tally, 20, fewest), MIN_GAP)
    findings, found = analysis.findings, analysis.crowd
    return {
        "spread found": analysis.has_spread,
        "any gap": bool(analysis.has_spread or findings.at_clients or findings.in_categories),
        "spread covered": found.spread.low <= round(rates.std(), 3) <= found.spread.high,
        "worst tenth less chance": found.figures["worst_tenth_accuracy"]
        - found.worst_tenth_by_chance,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--hide-below", type=int, default=10)
    options = parser.parse_args()
    for name, design in DESIGNS.items():
        means = measure(partial(crowd, fewest=options.hide_below, **design), options.trials)
        print(
            f"{name}: {', '.join(f'{what} {mean:.1%}' for what, mean in means.items())}", flush=True
        )


if __name__ == "__main__":
    main()
