"""The monitors' view of PyTorch, through the hooks and summaries of the dump."""
