"""Models, devices, the one local training loop and evaluation. No Flower, no Ray."""
