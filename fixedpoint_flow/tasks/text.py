"""Free text, cut into rows in one of two ways."""

from fixedpoint_flow.data import packing
from fixedpoint_flow.tasks.base import Task


class WrappedText(Task):
    """The paper's task: consecutive pieces of the text, each between two end-of-text tokens."""

    name = "wrapped"
    rows = packing.Wrapped
    has_edges = True


class TextWindows(Task):
    """The task whose rows are all the windows of the text that lie inside a document."""

    name = "windows"
    rows = packing.Windows
