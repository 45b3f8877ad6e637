"""Users' tables: from files as people save them to features, with federated preprocessing.

In `reading/`, `formats` gives a file's rows, `layout` finds the table in them, and `values` says what
the cells mean. `sheet` joins these steps. Each `site` then sums up its training rows in a `profile`.
From these `rules` makes the schema that `encoding` applies.
"""
