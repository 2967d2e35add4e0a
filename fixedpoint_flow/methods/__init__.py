"""The methods, one file for each, which train and sample each kind of run; and their registry."""
