"""Models compared on photos, with ground truth or without it."""
