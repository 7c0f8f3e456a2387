"""`patchmill report`: runs and their models, on one self-contained page."""
