"""Requests over Flower's Grid, to Ray's workers or to SuperNodes."""
