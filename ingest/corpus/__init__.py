"""The corpus's format, and reading it. Start at `reading.py`."""
