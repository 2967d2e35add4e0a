"""The maths of fixed-point flows, on arrays and plain callables."""
