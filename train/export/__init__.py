"""Putting a trained model to use: exporting it, and describing whole sources and corpora with it."""
