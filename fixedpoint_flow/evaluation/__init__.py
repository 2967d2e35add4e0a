"""Judges, scores and controls for text, and the exact oracle."""
