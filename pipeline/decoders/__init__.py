"""Stored bytes to floats on the device."""
