"""The method interface, the composition of methods, and the package's own methods."""
