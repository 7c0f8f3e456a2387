"""Scoring a model. A training run starts at `validation.py`, and `eval` and `report` start at `evaluation.py`."""
