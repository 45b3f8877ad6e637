"""Runs that are broken on purpose, and must still give the same model."""
