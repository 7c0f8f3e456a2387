"""The label rules of every format: `names` chooses the columns, and `values` says what each row is."""
