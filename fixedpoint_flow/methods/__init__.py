"""How each kind of run is trained and sampled: one file for each, and their registry."""
