"""hloc's and COLMAP's files, and the journal that keeps the work on them."""
