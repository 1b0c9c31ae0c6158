"""A table of values from documents: typed columns, a person's corrections, and the table as labels and as a score."""
