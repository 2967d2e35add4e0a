"""Settings, stored runs, foreign weights, and generating from a run."""
