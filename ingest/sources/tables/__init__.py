"""Patches that are rows: Parquet, Arrow, WebDataset tars, and lists of images."""
