"""Measuring a task's scores, a user's among them, with their sampling error."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.scores.distance import GROUPS
from fixedpoint_flow.support.errors import UserError, blamed
from fixedpoint_flow.tasks.base import ScoreFunction
from fixedpoint_flow.tasks.exam import Questions

_RULE_OF_THREE = 300.0

Value = np.ndarray | float | str


class Measure(NamedTuple):
    """One score of some samples.

    Attributes:
      value: the score. That of a list of True and False is the share of True, in percent.
      replicates: its value with each group of samples left out in turn, `[G]`.
      floor: for such a share, the least margin of error: 300 / n, for n different questions. A
        jackknife would be sure of 0% or 100%, however few they are. It is 0 for other scores.
    """

    value: float
    replicates: np.ndarray
    floor: float


def _checked(name: object, value: object, count: int) -> Value:
    if not (isinstance(name, str) and name.isidentifier()):
        raise UserError(f"a score's name is letters, digits and _, not {name!r}")
    if isinstance(value, str):
        return value
    values = np.asarray(value)
    if values.dtype.kind not in "biuf" or values.shape not in ((), (count,)):
        raise UserError(
            f"the score {name} must be one number, or a list with a number or a bool for each of "
            f"the {count} samples; got {value!r:.60}"
        )
    if not np.isfinite(values).all():
        raise UserError(f"the score {name} is not finite")
    if not values.ndim:
        return float(values)
    # A checker such as `len(text) and is_valid(text)` mixes zeros into its bools.
    has_bool = any(isinstance(item, bool | np.bool_) for item in np.array(value, object))
    return values.astype(bool) if has_bool and np.isin(values, (0, 1)).all() else values


def call(function: ScoreFunction, questions: Questions, samples: Sequence[str]) -> dict[str, Value]:
    """Calls a score function, and checks what it returns.

    Args:
      function: a task's function, or a user's.
      questions: the N prompts, with their references.
      samples: what a model wrote for each.

    Returns:
      Each score as an array `[N]` or a number, and each note as text.

    Raises:
      UserError: if the function fails, or returns anything else.
    """
    with blamed(f"{getattr(function, '__name__', 'eval.scores')}(prompts, samples, references)"):
        found = function(list(questions.prompts), list(samples), list(questions.references))
        if not isinstance(found, Mapping) or all(isinstance(v, str) for v in found.values()):
            raise UserError('it must return a dict of scores, such as {"valid": [...]}')
        return {name: _checked(name, value, len(samples)) for name, value in found.items()}


def require_same(names: Iterable[str], others: Iterable[str]) -> None:
    """Refuses a score that a function returns for some samples only.

    Args:
      names: the scores of one call.
      others: the scores of another.
    """
    for name in sorted(set(names) ^ set(others)):
        raise UserError(f"the score {name} is missing for some samples; return it every time")


def _groups(prompts: Sequence[str]) -> tuple[np.ndarray, int]:
    """Returns each sample's group and the count of different questions. Repeats share a group."""
    _, question = np.unique(np.array(prompts, object), return_inverse=True)
    question = question if any(prompts) else np.arange(len(prompts))
    return question % GROUPS, int(question.max()) + 1


def measure(
    functions: Sequence[ScoreFunction],
    questions: Questions,
    samples: Sequence[str],
    *,
    with_error: bool = True,
) -> dict[str, Measure | str]:
    """Computes scores, and their jackknife over groups of the questions.

    Args:
      functions: the score functions. Of two scores of one name, the earlier function's holds.
      questions: the N prompts, with their references.
      samples: what a model wrote for each.
      with_error: whether to compute the replicates, for which a function that gives one number for
        all the samples is called again for each group.

    Returns:
      Each score by its name, and each note as text.
    """
    (groups, count), found = _groups(questions.prompts), dict[str, Measure | str]()
    left_out = range(min(count, GROUPS) * (with_error and count > 1))
    rests = [np.flatnonzero(groups != group).tolist() for group in left_out]
    for function in functions:
        values, again = call(function, questions, samples), []
        if any(isinstance(value, float) for value in values.values()):
            again = [call(function, questions.some(r), [samples[i] for i in r]) for r in rests]
        for each in again:
            require_same(values, each)
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                is_share = value.dtype == bool
                value = value * (100.0 if is_share else 1.0)
                replicates = np.array([value[rest].mean() for rest in rests])
                own = Measure(float(value.mean()), replicates, is_share * _RULE_OF_THREE / count)
            elif isinstance(value, float):
                own = Measure(value, np.array([each[name] for each in again], float), 0.0)
            found.setdefault(name, value if isinstance(value, str) else own)
    return found
