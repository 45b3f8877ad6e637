"""Flower Strategy classes: the base of every server rule, and LipFed's exchange around one."""
