"""Taking a model out. `predict.py` is copied into every export, and imports nothing from here."""
