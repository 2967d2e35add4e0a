"""Output heads: how a trunk's output becomes an estimate and tokens, and which losses fit it."""
