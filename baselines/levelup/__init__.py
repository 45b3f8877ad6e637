"""levelup. Read imitation.py for the equations, then strategy.py and method.py."""
