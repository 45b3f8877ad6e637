"""Rewrite the manual's tables from the files in `results/`. A test keeps them in step.

A table follows a line `<!-- table: NAME -->`.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from experiments.benchmarks import tables as speed_tables
from experiments.common.paths import CHECKOUT, RESULTS
from experiments.common.results import Results
from experiments.paper import claims, full_length
from experiments.sites import choosing, first_comparison

REDUCED, PAPER = Results(RESULTS / "reduced"), Results(RESULTS / "paper")
_TABLE = re.compile(r"^<!-- table: (\S+) -->\n+(?:\|.*\n)*\n*", re.MULTILINE)


def tables() -> dict[str, str]:
    return {
        "headline": choosing.headline(REDUCED),
        "real-sites": choosing.real_sites(REDUCED),
        "first-comparison": first_comparison.table(REDUCED),
        "against-fedavg": claims.against_fedavg(REDUCED),
        "full-length": full_length.table(PAPER),
        "speed": speed_tables.speed(),
        "scale": speed_tables.scale(),
        "interfaces": speed_tables.interfaces(),
    }


def pages() -> dict[Path, str]:
    """Return each page as it should be."""
    made = tables()

    def filled(old: re.Match[str]) -> str:
        # Markdown takes text right under a table for another row.
        return f"<!-- table: {old[1]} -->\n\n{made[old[1]]}\n"

    return {
        page: _TABLE.sub(filled, page.read_text("utf-8")).rstrip() + "\n"
        for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]
    }


def main(words: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(words)
    for page, text in pages().items():
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
