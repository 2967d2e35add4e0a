"""`--mode=score`: anyone's samples to one JSON object."""

import json
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np

from fixedpoint_flow.data import documents, folders, preparing
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.tokenizer import END_OF_TEXT
from fixedpoint_flow.hardware import runtime
from fixedpoint_flow.scores import curves, scoring
from fixedpoint_flow.scores.copying import INDEXED_TOKENS, TrainingText
from fixedpoint_flow.scores.judge import DEFAULT, load_judge
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError

_MARKS = re.compile(f"(?:\n?{re.escape(END_OF_TEXT)}\n?)+")


def _unmarked(text: str) -> str:
    """Removes the end-of-text marks of others' samples. One inside a text becomes a line break."""
    return "\n".join(filter(None, _MARKS.split(text)))


def _texts(name: str, reading: Reading) -> list[str]:
    chosen, skipped = folders.find_files(name, reading.fields)
    folders.report(name, chosen, skipped)
    texts, between = [], 0
    for file in chosen:
        for text in documents.whole(documents.read([file], reading), name):
            parts = _MARKS.split(text)
            between += len(parts) > 1 and sum(map(bool, parts)) != 1
            texts.append(
                _unmarked(text).rstrip(None if documents.is_plain(file, reading.field) else "")
            )
    if not any(text.strip() for text in texts):
        raise UserError(f"there is nothing to score: {name} is empty, or all its samples are")
    stores.warn_of_marks(name, between, END_OF_TEXT)
    return texts


def _training_text(name: str, reading: Reading) -> TrainingText:
    with tempfile.TemporaryDirectory() as cache:
        store = preparing.obtain(name, Path(cache), reading)
        return TrainingText(store.tokenizer, np.array(store.tokens[:INDEXED_TOKENS]))


def _first(points: Sequence[scoring.Scores], scorer: scoring.Scorer) -> scoring.Scores:
    """Returns the first point's scores, with the frontier's gPPL at the reference's entropy."""
    matched = curves.at_entropy(points, scorer.data["entropy"]) if scorer.data else {}
    return points[0] | matched


def _given(name: str, texts: Iterable[str]) -> list[str]:
    listed = [] if isinstance(texts, str) else list(texts)
    if isinstance(texts, str) or not all(isinstance(text, str) for text in listed):
        raise UserError(f"{name} must be a list of texts; run.texts gives one for tokens")
    return [_unmarked(text) for text in listed]


def score(
    texts: Iterable[str],
    *,
    judge: str = DEFAULT,
    protocol: str = "paper",
    reference: Iterable[str] = (),
) -> scoring.Scores:
    """Scores any texts, as `--mode=score` does.

    Args:
      texts: the samples.
      judge: a causal language model on the Hub or in a folder, or "markov".
      protocol: "paper" also charges end-of-text to each text shorter than the longest; "text" does
        not.
      reference: real texts of the samples' length. SOL and reverse perplexity need them.

    Returns:
      The scores by name: `gppl`, `entropy`, `warnings` and more. A reference adds `sol` and
      `reverse_ppl`, and their values for real text, `data_sol` and `data_reverse_ppl`.
    """
    options.check("protocol", protocol, Annotated[str, options.OneOf(scoring.PROTOCOLS)])
    samples, real = _given("texts", texts), _given("reference", reference)
    scorer = scoring.Scorer(load_judge(judge), protocol, real)
    return _first([scorer.score(samples)], scorer)


def print_scores(
    samples: Sequence[str],
    judge: str = DEFAULT,
    protocol: str = "paper",
    reference: str = "",
    training: str = "",
    mauve: bool = False,
    column: str = "text",
    unit: str = "line",
    separator: str = "",
    reference_column: str = "",
    training_column: str = "",
    tokenizer: str = "",
    end_token: str = "",
) -> None:
    """Prints the scores of a file of samples as JSON.

    Args:
      samples: the files. Any after the first are further points of the same frontier.
      judge: the language model that scores the samples.
      protocol: how gPPL is scored: "paper" or "text".
      reference: real texts of the samples' length, for SOL and reverse perplexity.
      training: the training data, to look for copying.
      mauve: whether to compute MAUVE too.
      column: the field that holds the text.
      unit: what a document of a text file is: line, paragraph or file.
      separator: the text between documents.
      reference_column: the column of `reference`, if it has its own.
      training_column: the column of `training`, if it has its own.
      tokenizer: the tokenizer of `training`; by default the judge's.
      end_token: the token that ends a document, if not the tokenizer's own.
    """
    reading = Reading(
        column=column,
        unit=unit,
        separator=separator,
        tokenizer=tokenizer or judge,
        end_token=end_token,
    )
    sets = [_texts(name, reading) for name in samples]
    if not reference and (mauve or len(sets) > 1):
        raise UserError("MAUVE, and a frontier of several files, need real texts: give --reference")
    real = _texts(reference, reading.for_another(reference_column)) if reference else []
    runtime.start(0)
    trained_on = (
        _training_text(training, reading.for_another(training_column)) if training else None
    )
    scorer = scoring.Scorer(load_judge(judge), protocol, real, trained_on, mauve)
    points = [scorer.score(texts) for texts in sets]
    result = _first(points, scorer)
    if len(points) > 1:
        result["frontier"] = [{"file": f, **p} for f, p in zip(samples, points, strict=True)]
    print(json.dumps(result))
