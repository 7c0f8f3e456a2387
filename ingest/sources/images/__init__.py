"""Patches that are images: decoding them, folders of them, and the benchmarks UBC PhotoTour and HPatches."""
