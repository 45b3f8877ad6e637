"""Taking a model out. `script.py` goes along, with all the modules that it imports."""
