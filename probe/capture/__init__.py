"""Torch calls to records."""
