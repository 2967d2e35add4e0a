"""`--mode=score`: anyone's samples to one JSON object."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fixedpoint_flow.data import documents
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.evaluation import metrics, scoring
from fixedpoint_flow.evaluation.judge import DEFAULT, load_judge
from fixedpoint_flow.jobs import runtime


def _texts(name: str, column: str, unit: str) -> list[str]:
    texts = list(documents.read_files(documents.find_files(name), column, unit))
    if not any(text.strip() for text in texts):
        raise UserError(f"there is nothing to score: {name} is empty, or all its samples are")
    return texts


def _training_stream(name: str, column: str) -> tuple[Tokenizer, np.ndarray]:
    with tempfile.TemporaryDirectory() as cache:
        store = stores.obtain(name, Path(cache), column=column)
        # A store knows which of its tokens were trained on. Of plain files, all may have been.
        stream = store.train if store.path == Path(name) else store.tokens
        return store.tokenizer, np.array(stream[: metrics.INDEXED_TOKENS])


def score(
    samples: Sequence[str],
    judge: str = DEFAULT,
    protocol: str = "paper",
    reference: str = "",
    training: str = "",
    mauve: bool = False,
    column: str = "text",
    unit: str = "line",
) -> None:
    """Prints the first file's scores. Further files are other points of the same frontier."""
    sets = [_texts(name, column, unit) for name in samples]
    if not reference and (mauve or len(sets) > 1):
        raise UserError("MAUVE, and a frontier of several files, need real texts: give --reference")
    real = _texts(reference, column, unit) if reference else []
    runtime.start(0)
    stream = _training_stream(training, column) if training else None
    scorer = scoring.Scorer(load_judge(judge), protocol, real, stream, mauve)
    points = [scorer.score(texts) for texts in sets]
    result = dict(points[0])
    if scorer.data:
        result |= scoring.at_data_entropy(points, scorer.data["entropy"])
    if len(points) > 1:
        result["frontier"] = [{"file": f, **p} for f, p in zip(samples, points, strict=True)]
    print(json.dumps(result))
