"""Records to HDF5 and back. Imports neither capture nor analysis, and no torch."""
