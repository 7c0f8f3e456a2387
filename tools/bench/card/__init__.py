"""The acceptance run: whether training is right on this GPU, and how fast. `parts.py` lists what is tried."""
