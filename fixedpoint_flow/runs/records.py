"""Samples as records of text, with their prompts and their passes."""

import logging
from collections.abc import Sequence

import numpy as np

from fixedpoint_flow.data.tokenizer import BROKEN
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.writer import Written
from fixedpoint_flow.support.options import Json

_log = logging.getLogger(__name__)


def of_samples(
    run: Run, samples: Written, prompts: Sequence[str], suffixes: Sequence[str], length: int
) -> list[Json]:
    """Describes samples, with their known parts as they were typed and not as tokenised.

    Args:
      run: the run that wrote them.
      samples: their tokens `[N, L]`, and their passes `[N]`.
      prompts: the prompt of each, which may be empty.
      suffixes: the suffix of each, which may be empty.
      length: the length that they were asked for in.

    Returns:
      A record for each, as `generate_texts` gives them.
    """
    records, prompting, is_prompted = [], run.prompting, any(prompts) or any(suffixes)
    for row, passes, prompt, suffix in zip(*samples, prompts, suffixes, strict=True):
        found = prompting.record(row, prompt, suffix, length)
        record: Json = {"text": found["text"]} | ({"prompt": prompt} | found if is_prompted else {})
        if lost := prompting.ends(prompt, suffix, length).lost:
            record["unread"] = lost
        records.append(record | {"passes": np.asarray(passes).item(), "tokens": row.tolist()})
    return records


def answer(run: Run, record: Json) -> str:
    """Picks the text of a sample that a task's scores read.

    Args:
      run: the run that wrote it.
      record: the sample's record.

    Returns:
      The target, on a task with targets; and otherwise the whole text.
    """
    return str(record["written" if run.prompting.needs_prompt else "text"])


def warn_of_broken_bytes(records: Sequence[Json]) -> None:
    """Warns if some samples are not valid UTF-8.

    Args:
      records: the samples' records.
    """
    if broken := sum(BROKEN in r["text"] and BROKEN not in r.get("prompt", "") for r in records):
        _log.warning("%d of the samples have broken bytes, which show as U+FFFD", broken)
