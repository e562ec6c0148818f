"""The cost of recording and monitoring on a GPU."""
