"""adapt: sites count alike, finish the model on their own data, and match their thresholds."""
