"""Examples that a user's Python function yields, in place of a file."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fixedpoint_flow.data import formats
from fixedpoint_flow.data.formats import Record
from fixedpoint_flow.support.errors import UserError, blamed

Generator = Callable[[], Iterable[str | tuple[str, str]]]
"""A function with no arguments that yields texts, or pairs of a source and a target."""

MOST_EXAMPLES, _REPEATED = 2_000_000, 20


class Generated(NamedTuple):
    """All that a generator yields: a record for each example, and a hash of them."""

    records: list[Record]
    digest: str

    @property
    def has_pairs(self) -> bool:
        """Whether each example is a source and a target."""
        return len(self.records[0].texts) == 2


def name_of(source: str | Generator) -> str:
    """Names a source for a reader.

    Args:
      source: a value of `data.source`.

    Returns:
      The value itself if it is text, and else the function's name with brackets.
    """
    return source if isinstance(source, str) else f"{getattr(source, '__name__', 'function')}()"


def _record(example: object, where: str, width: int) -> Record:
    texts = list(example) if isinstance(example, tuple | list) else [example]
    if len(texts) != width:
        raise UserError(f"{where} has {len(texts)} parts; yield only texts, or only pairs of texts")
    if wrong := [type(text).__name__ for text in texts if not isinstance(text, str)]:
        raise UserError(f"{where} holds a value of type {wrong[0]}, not text; write it as a string")
    return Record(where, [formats.as_text(text, where) for text in texts])


@functools.lru_cache(maxsize=4)
def collect(generator: Generator) -> Generated:
    """Runs a generator to its end.

    Every job does so, because only the examples themselves show whether they have changed.

    Args:
      generator: the user's function.

    Returns:
      Its examples.

    Raises:
      UserError: if it fails, yields nothing or too much, or yields other examples when it is run
        again.
    """
    name = name_of(generator)
    with blamed(name):
        start = list(itertools.islice(generator(), _REPEATED))
        examples = list(itertools.islice(generator(), MOST_EXAMPLES + 1))
    if not 0 < len(examples) <= MOST_EXAMPLES:
        raise UserError(
            f"{name} must yield from 1 to {MOST_EXAMPLES:,} examples; put more in a file"
        )
    width = 2 if isinstance(examples[0], tuple | list) else 1
    records = [_record(e, f"{name}, example {n}", width) for n, e in enumerate(examples, 1)]
    if start != examples[:_REPEATED]:
        raise UserError(
            f"{name} yields other examples each time, so no run could be resumed or compared; draw "
            "them from a seeded generator that it makes itself, such as random.Random(0)"
        )
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(record.texts).encode())
    return Generated(records, digest.hexdigest())
