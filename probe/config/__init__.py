"""Settings: reading them from files and arguments, for a recording and for the monitor."""
