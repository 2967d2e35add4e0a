"""The losses. Each is a random `draw`, then a deterministic `evaluate` of that draw."""
