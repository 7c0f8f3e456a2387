"""Scoring a trained model on a whole split. Start reading at `evaluation.py`."""
