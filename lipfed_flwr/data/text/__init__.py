"""`text-column`: a table's texts, as hashed n-grams or as a pretrained encoder's tokens."""
