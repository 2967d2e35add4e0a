"""The chips, devices and memory of a job, and planning for a card that is not at hand."""
