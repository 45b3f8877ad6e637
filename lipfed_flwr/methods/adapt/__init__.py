"""adapt: sites finish the shared model on their own data, and match their thresholds."""
