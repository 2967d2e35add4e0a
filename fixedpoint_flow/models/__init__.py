"""Models: networks with their parameters bound, with one file for each family."""
