"""A new task: windows of the text, read from right to left."""

from fixedpoint_flow.data import packing
from fixedpoint_flow.tasks.base import Task


class _Reversed(packing.Windows):
    def read(self, indices):
        return super().read(indices)[..., ::-1]


class Backwards(Task):
    name = "backwards"
    rows = _Reversed
