"""Scores of text: the judges, the statistics, the n-gram controls and the exact oracle."""
