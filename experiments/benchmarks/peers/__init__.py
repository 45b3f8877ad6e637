"""The speed benchmark's work, done without lipfed-flwr."""
