"""Free text, cut into rows in one of two ways."""

from fixedpoint_flow.data import packing
from fixedpoint_flow.tasks.base import Task


class WrappedText(Task):
    """The paper's task: consecutive pieces of the text, each between two end-of-text tokens."""

    name = "wrapped"
    rows = packing.Wrapped
    has_edges = True


class TextWindows(Task):
    """Every window of the text that lies inside a document."""

    name = "windows"
    rows = packing.Windows
