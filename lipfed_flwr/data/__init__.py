"""Data sets, and how they are split into clients."""
