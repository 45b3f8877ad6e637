"""The method interface, how methods are joined, and the package's own methods."""
