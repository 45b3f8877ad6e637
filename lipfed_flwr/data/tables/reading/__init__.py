"""From a table's file to cells that are numbers, dates or names."""
