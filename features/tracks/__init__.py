"""Verified matches to tracks, for `cut`."""
