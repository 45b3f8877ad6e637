"""The NumPyClient, and what a node allows."""
