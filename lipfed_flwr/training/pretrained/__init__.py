"""`model = timm:NAME` and `hf:NAME`: the networks, and training only their last layer."""
