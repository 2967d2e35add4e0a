"""Scores for text, and the pages that show them."""
