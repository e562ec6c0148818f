"""The monitors' view of MindSpore."""
