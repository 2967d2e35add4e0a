"""Scoring a run, and comparing runs."""
