"""Corpora at a URL: downloads, and the cache that they fill."""
