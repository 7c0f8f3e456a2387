"""Two photos' matches, and which pairs are worth trying. Nothing here knows of files."""

Pair = tuple[str, str]
"""The names of two photos."""
Size = tuple[int, int]
"""A photo's width and height."""
