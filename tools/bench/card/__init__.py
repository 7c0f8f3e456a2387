"""The acceptance run: whether training is right on this card, and how fast. `parts.py` lists what is tried."""
