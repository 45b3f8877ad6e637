"""DP-SGD: the training steps of a run with `dp-model-epsilon`."""
