"""The studies that make the paper's figures and tables."""
