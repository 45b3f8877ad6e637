"""`model = timm:NAME`: the network, and training only its last layer."""
