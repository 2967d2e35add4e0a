"""Tasks: how an example becomes a row and a mask, what a sample means, and how it is scored."""
