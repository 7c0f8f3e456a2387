"""Sources to shards. Start at `passes.py`."""
