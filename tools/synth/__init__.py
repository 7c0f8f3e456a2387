"""Synthetic blob patterns."""
