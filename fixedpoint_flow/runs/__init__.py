"""Stored runs, foreign weights, and generating from a run."""
