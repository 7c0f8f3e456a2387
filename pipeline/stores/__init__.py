"""Where a corpus's patches are kept while a run draws from them. `store.py` has the protocol."""
