"""Features of whole photos: their files, their matches, and how many of those are right."""
