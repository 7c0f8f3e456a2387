"""Containers of arrays, whatever their format: which array is what, and which axis is which."""
