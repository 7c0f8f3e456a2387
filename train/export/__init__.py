"""Putting a trained model to use: folding it, exporting it, and describing patches with it."""
