"""The task of writing one whole example, such as a molecule, in a padded row."""

from collections.abc import Sequence

import numpy as np

from fixedpoint_flow.data import packing
from fixedpoint_flow.data.examples import Examples
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.tasks.base import Task
from fixedpoint_flow.tasks.prompting import PaddedPrompting, Prompting


class WholeExamples(Task):
    """The task whose rows hold one document each. The padding is learned, and so is the length."""

    name = "examples"
    rows = packing.Padded
    has_examples = True

    def lengths(self, examples: Examples) -> np.ndarray:
        return np.asarray(examples.stops - examples.starts - 1)

    def prompting(self, vocabulary: Vocabulary, length: int, masks: Sequence[str]) -> Prompting:
        return PaddedPrompting(vocabulary, length, self.has_edges)
