"""A faster convolution for the CPU, compiled from C on first use."""
