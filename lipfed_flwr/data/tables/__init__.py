"""Users' tables: from files as people save them to features, with federated preprocessing.

`records` finds the rows of a file, `sheet` its header, and `values` what its cells mean. Each
`site` sums up its training rows in a `profile`, from which the sites agree on a schema.
"""
