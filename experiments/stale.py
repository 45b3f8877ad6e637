"""List the stored results that today's code would no longer give, and fail if there are any.

It trains a miniature of each experiment, so the data must lie in `$LIPFED_DATA_DIR`.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments.common.paths import RESULTS
from experiments.common.results import Results
from experiments.common.signature import are_alike


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="with a folder per profile")
    parser.add_argument("--data", nargs="+", metavar="NAME", help="check only these data sets")
    options = parser.parse_args(words)
    counts = {"current": 0, "stale": 0}
    for results in (Results(f) for f in sorted(options.results.iterdir()) if f.is_dir()):
        for experiment in results.stored():
            if experiment.data not in (options.data or [experiment.data]):
                continue
            stored = results.runs(experiment)["signature"].astype(object).fillna("")
            current = experiment.signature(results.profile)
            stale = [seed for seed, each in stored.items() if not are_alike(each, current)]
            counts["stale"] += len(stale)
            counts["current"] += len(stored) - len(stale)
            if stale:
                name = f"{experiment.data}, {experiment.method}, {experiment.variant}"
                print(f"Stale in {results.profile}: {name}, seeds {stale}", flush=True)
    print("Rows: " + ", ".join(f"{count} {state}" for state, count in counts.items()))
    if counts["stale"]:
        sys.exit("Delete the stale rows and their run folders, and run their scripts again.")


if __name__ == "__main__":
    main()
