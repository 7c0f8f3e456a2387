"""Scoring a model.

A training run uses `holdout.py` and `validation.py`, which rest on `scores.py`, `tally.py`, `references.py` and
`gallery.py`. `eval` and `report` add the rest, which starts at `evaluation.py`.
"""
