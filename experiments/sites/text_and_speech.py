"""The default models on text and speech: accuracy over three seeds, and time beside scikit-learn.

    python -m experiments.sites.text_and_speech [CASE ...] [--seeds N]

The data lies in $LIPFED_DATA_DIR.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import lipfed_flwr
from lipfed_flwr.config.resolve import default_data_dir

DATA = Path(default_data_dir())
SENTENCES: dict[str, Any] = {"data": DATA / "sentences/sentences.csv", "label": "positive"}
SENTENCES |= {"client_column": "source", "text_column": "sentence"}
TWEETS: dict[str, Any] = {"data": DATA / "afrisenti/tweets.csv", "label": "label"}
TWEETS |= {"client_column": "language", "text_column": "tweet", "split_column": "split"}
MINILM = {"model": "hf:sentence-transformers/all-MiniLM-L6-v2", "freeze_backbone": True}
CASES: dict[str, dict[str, Any]] = {
    "sentences": SENTENCES,
    "sentences-minilm": SENTENCES | MINILM,
    "afrisenti": TWEETS,
    "afrisenti-adapt": TWEETS | {"method": "adapt"},
    "spoken-digits-adapt": {"data": DATA / "spoken-digits", "method": "adapt"},
}
POOLED = """
import sys, numpy, pandas
from sklearn.linear_model import LogisticRegression
from lipfed_flwr.data.text import ngrams
rows = pandas.read_csv(sys.argv[1], keep_default_na=False)
hashed, sides = ngrams.hashed(rows["tweet"].tolist()), []
for side in ("train", "test"):
    own = numpy.flatnonzero(rows["split"] == side)
    sides.append((ngrams.features_of(hashed, own) / ngrams.NORM, rows.iloc[own]))
(x, train), (new, test) = sides
is_right = LogisticRegression().fit(x, train["label"]).predict(new) == test["label"]
print(is_right.groupby(test["language"]).mean().agg(["mean", "min"]).round(3).to_dict())
"""


def print_accuracy(case: str, seeds: int, folder: str) -> None:
    found = []
    for seed in range(seeds):
        run = lipfed_flwr.run(**CASES[case], seed=seed, out=f"{folder}/{case}-{seed}", quiet=True)
        found.append([run.summary[name] for name in ("accuracy", "worst_client_accuracy")])
        print(f"  seed {seed}: {np.round(found[-1], 3)}", flush=True)
    print("{}: {:.1%} over the sites, {:.1%} at the worst".format(case, *np.mean(found, axis=0)))


def print_time(name: str, *words: object, shows_output: bool = False) -> None:
    start, output = time.monotonic(), None if shows_output else subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=output)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status
    seconds, gigabytes = time.monotonic() - start, usage.ru_maxrss / 1e6
    print(f"{name}: {seconds:.1f} s, and {gigabytes:.2f} GB in its largest process")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}, or time")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        for case in given.cases or [*CASES, "time"]:
            if case != "time":
                print_accuracy(case, given.seeds, folder)
                continue
            flags = (f"--{name.replace('_', '-')}={value}" for name, value in TWEETS.items())
            fresh = f"--out={folder}/timed", f"--data-dir={folder}"
            print_time("lipfed run", "-m", "lipfed_flwr", "run", *flags, *fresh)
            print_time("scikit-learn", "-c", POOLED, TWEETS["data"], shows_output=True)


if __name__ == "__main__":
    main()
