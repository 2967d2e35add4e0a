"""Hides the optional torch from the processes that tests start, where it takes seconds to load."""

raise ModuleNotFoundError("No module named 'torch'", name="torch")
