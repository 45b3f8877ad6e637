"""Models, devices, the one training loop and evaluation."""
