"""Setting groups of runs against a baseline at equal passes, whatever score decides."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from fixedpoint_flow.evaluation import verdicts
from fixedpoint_flow.evaluation.groups import Group
from fixedpoint_flow.reports import sentences
from fixedpoint_flow.reports.findings import Result
from fixedpoint_flow.runs import history
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import sampler_of
from fixedpoint_flow.support.options import Json

BASELINE = "baseline"
_ENOUGH_SEEDS, _EQUAL_TIME, _TOLD = 3, 1.15, 3

Estimate = TypeVar("Estimate")


class Measured(NamedTuple, Generic[Estimate]):
    """A setting's row of results, and its estimate, which is None if a seed wrote nothing."""

    row: Result
    estimate: Estimate | None


class Referee(NamedTuple, Generic[Estimate]):
    """How one kind of score measures and decides.

    Attributes:
      passes: `passes(run, **options)` counts the network passes for a text.
      over_seeds: `over_seeds(name, runs, options)` tunes, scores and pools a setting's runs.
      against: `against(estimate, baseline, questions)` gives the verdict and its figures.
    """

    passes: Callable[..., float]
    over_seeds: Callable[[str, Sequence[Run], Json], Measured[Estimate]]
    against: Callable[[Estimate, Estimate, int], Result]


def _own_steps(group: Group) -> list[int]:
    steps = group.sampler.get("num_steps")
    return [steps] if steps else list(group.runs[0].metadata.eval_steps)


def _steps_within(rival: Result, group: Group, referee: Referee[Estimate]) -> int:
    """Finds the most steps that a group can take in a rival's passes, or else its fewest.

    The rival's own count of steps comes first, since it usually takes the same passes.
    """
    run, passes = group.runs[0], rival["passes"]
    if group.sampler.get("num_steps") or sampler_of(run).by_token:
        return _own_steps(group)[0]

    def taken(steps: int) -> float:
        return referee.passes(run, **group.sampler | {"num_steps": steps})

    if taken(rival["steps"]) == passes:
        return int(rival["steps"])
    steps = max(math.floor(passes), 1)
    while steps > 1 and taken(steps) > passes:
        steps = max(math.floor(steps * passes / taken(steps)), 1)
    return steps


def _measured(group: Group, steps: int, referee: Referee[Estimate]) -> Measured[Estimate]:
    times = [history.train_seconds([run]) for run in group.runs]
    seconds = None if None in times else sum(filter(None, times)) / len(times)
    row, estimate = referee.over_seeds(
        group.model, group.runs, group.sampler | {"num_steps": steps}
    )
    known = {"name": group.name, "setting": group.setting or None, "train_seconds": seconds}
    return Measured(row | known, estimate)


def _judged(
    group: Group,
    baseline: Sequence[Measured[Estimate]],
    referee: Referee[Estimate],
    further_steps: Sequence[int],
) -> list[Result]:
    """Scores a group within the passes of each row of the baseline, and adds the verdicts."""
    rivals = collections.defaultdict(list)
    for rival in baseline:
        rivals[_steps_within(rival.row, group, referee)].append(rival)
    rows = []
    for steps in sorted({*rivals, *further_steps}):
        row, estimate = _measured(group, steps, referee)
        nearest = min(
            rivals.get(steps, ()), key=lambda r: abs(r.row["passes"] - row["passes"]), default=None
        )
        if estimate and nearest and nearest.estimate:
            row |= referee.against(estimate, nearest.estimate, len(rivals))
            row["baseline_passes"] = nearest.row["passes"]
        rows.append(row)
    return rows


def tables(
    groups: Sequence[Group], referee: Referee[Estimate], num_steps: int | None
) -> list[list[Result]]:
    """Measures each group, and judges it at the passes that the first one takes.

    Args:
      groups: the runs, grouped by setting. The first group is the baseline.
      referee: measures and decides.
      num_steps: one count of steps for the baseline; None for every group's `eval_steps`.

    Returns:
      The rows of each group.
    """
    first, *others = groups
    baseline = [
        _measured(first, n, referee) for n in ([num_steps] if num_steps else _own_steps(first))
    ]
    own = [row | ({"verdict": BASELINE} if others else {}) for row, _ in baseline]
    return [
        own,
        *(_judged(g, baseline, referee, () if num_steps else _own_steps(g)) for g in others),
    ]


def _passes(rows: Sequence[Result]) -> str:
    """Names the passes of some rows, as in "1 and 2 passes" or "17 passes against 2"."""
    own, other = (
        sentences.listed([f"{row[key]:.3g}" for row in rows])
        for key in ("passes", "baseline_passes")
    )
    return f"{own} pass{'es' * (own != '1')}" + f" against {other}" * (own != other)


def summary(
    found: Sequence[Sequence[Result]],
    gaps: Callable[[Sequence[Result]], str],
    of_controls: Iterable[str],
) -> Iterator[str]:
    """Puts a comparison into words.

    Args:
      found: the result of `tables`.
      gaps: words the gaps of some judged rows, so that they can follow "with".
      of_controls: sentences on the controls.

    Yields:
      The best rival's verdict, then the controls, then all that qualifies them.
    """

    def told(rows: Sequence[Result]) -> str:
        by_verdict = collections.defaultdict(list)
        for row in rows:
            by_verdict[sentences.verdict(row)].append(row)
        parts = (f"{v} at {_passes(own)}, with {gaps(own)}" for v, own in by_verdict.items())
        return f"Against {found[0][0]['name']}, {rows[0]['name']} is {'; and '.join(parts)}."

    def standing(rows: Sequence[Result]) -> tuple[bool, float]:
        return min((row["verdict"] != verdicts.BETTER, -sentences.lead(row)) for row in rows)

    judged = sorted(
        filter(None, ([r for r in own if "baseline_passes" in r] for own in found)), key=standing
    )
    if judged:
        yield told(judged[0])
    elif len(found) == 1:
        yield "These runs differ only by seed, so there is nothing to rank."
    else:
        yield "There is no verdict, because some runs wrote nothing that can be scored."
    yield from of_controls
    yield from map(told, judged[1:_TOLD])
    if judged[_TOLD:]:
        yield f"The table has {len(judged[_TOLD:])} more."
    for own in judged[:_TOLD]:
        times = own[0]["train_seconds"], found[0][0]["train_seconds"]
        if all(times) and not 1 / _EQUAL_TIME < times[0] / times[1] < _EQUAL_TIME:
            yield f"The runs of {own[0]['name']} trained {times[0] / times[1]:.2g} times as long."
    if judged and min(own[0]["seeds"] for own in found) < _ENOUGH_SEEDS:
        yield (
            f"A claim about a method needs {_ENOUGH_SEEDS} seeds a side; train more with "
            "--sweep=seed=0,1,2."
        )
