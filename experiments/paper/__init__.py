"""A script for each figure and table of the paper, and for our own comparisons."""
