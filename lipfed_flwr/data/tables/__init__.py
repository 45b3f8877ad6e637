"""Users' tables: from files as people save them to features, with federated preprocessing.

In `reading/`, `records` gives a file's rows, `header` finds the table in it, `body` keeps the rows of
data, and `values` says what the cells mean. `sheet` joins these steps. Each `site` then sums up its
training rows in a `profile`. From these `agreement` makes the schema that `encoding` applies.
"""
