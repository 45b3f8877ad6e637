"""Flower's simulation on Ray, in a process of its own."""
