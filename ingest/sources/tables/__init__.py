"""Patches that are rows: Parquet, Arrow and WebDataset tars."""
