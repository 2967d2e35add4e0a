"""MAUVE (Pillutla et al., arXiv:2102.01454), on the judge's features."""

import contextlib
import importlib.util
import sys

from fixedpoint_flow.scores.base import Samples, Score
from fixedpoint_flow.support.errors import UserError


class Mauve(Score):
    """How much the samples and real text overlap, from 0 to 1."""

    name, label = "mauve", "MAUVE"
    is_optional = True

    def __init__(self) -> None:
        if importlib.util.find_spec("mauve") is None:
            raise UserError("MAUVE needs the extra: pip install '.[mauve]'")

    def measure(self, samples: Samples) -> float | None:
        import mauve

        if samples.reference is None:
            return None
        real, written = samples.reference.judged.features, samples.judged.features
        with contextlib.redirect_stdout(sys.stderr):
            return float(mauve.compute_mauve(p_features=real, q_features=written).mauve)
