"""Hides the optional torch from the processes that tests start, where it takes seconds to load."""

import sys

sys.modules["torch"] = None
