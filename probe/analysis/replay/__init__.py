"""Recomputes a recorded op from its recorded inputs, and judges its recorded result."""
