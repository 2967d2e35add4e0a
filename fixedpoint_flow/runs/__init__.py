"""Runs: storing a trained model, opening it again, and generating text from it."""
