"""LipFed. Read references.py and barrier.py for the equations, then strategy.py and method.py."""
