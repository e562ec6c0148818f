"""How `compare` and `check` scale with the number of ranks."""
