"""One file for each training framework. None is imported until it is asked for."""
