"""Measuring runs: the table that ends an experiment, the studies, and their reports."""
