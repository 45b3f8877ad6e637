"""Results in words, tables, figures and HTML."""
