"""Time and memory. Run these on a quiet machine."""
