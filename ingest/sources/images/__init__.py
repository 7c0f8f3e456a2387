"""Patches that are images: folders, lists, and the field's benchmarks."""
