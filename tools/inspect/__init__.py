"""Looking inside a source or a corpus, in words and in pictures."""
