"""What the command line does: one function for each mode."""
