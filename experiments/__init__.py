"""Experiments and benchmarks. Run them from the checkout: `python -m experiments.paper.reproduce`."""
