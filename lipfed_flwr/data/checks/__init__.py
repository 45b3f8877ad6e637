"""Checks on data. Each works on aggregates or on one site's rows, and yields `Problem`s."""
