"""Analyses that span the ranks of a job."""
