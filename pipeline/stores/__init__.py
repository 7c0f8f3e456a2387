"""Where a corpus's patches are kept while a run draws from them, and how they become floats on the device."""
