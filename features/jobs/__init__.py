"""`describe` and `match`, from files to files."""
