"""`patchmill report`: runs and other models, on one self-contained page."""
