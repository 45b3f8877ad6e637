"""The run folder, comparisons, figures and reports. No Flower, no Ray."""
