"""Where the checkout and the published results are."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
RESULTS = CHECKOUT / "experiments/results"
