"""Networks with their weights bound: one file for each family, with its importer."""
