"""Laplace noise on the shared subgroup statistics, and its accounting."""
