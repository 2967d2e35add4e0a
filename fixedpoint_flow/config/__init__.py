"""The schema of an experiment's settings, with their overrides and their identity."""
