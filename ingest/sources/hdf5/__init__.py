"""HDF5 files, and Julia's JLD2 among them, as trees of arrays."""
