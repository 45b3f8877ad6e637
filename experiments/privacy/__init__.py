"""What `dp-model-epsilon` costs, and whether it holds."""
