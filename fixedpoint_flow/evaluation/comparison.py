"""Comparing settings at equal passes, each with a tuned sampler and over its seeds."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.evaluation import verdicts
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.evaluation.groups import Group
from fixedpoint_flow.evaluation.verdicts import Estimate
from fixedpoint_flow.reports import sentences
from fixedpoint_flow.reports.findings import Findings, Plot, Result, Table, shown
from fixedpoint_flow.runs import history
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import sampler_of
from fixedpoint_flow.scores import base as scores
from fixedpoint_flow.scores.base import Score
from fixedpoint_flow.support import kinds
from fixedpoint_flow.support.options import Json

BASELINE = "baseline"
SCORE_COLUMNS = ("seeds", "sol", "sol_interval", "reverse_ppl", "gppl", "entropy")
_OF_THE_SETTING = ("model", "steps", "iterations", "sampler", "tuned", "texts")
_OF_THE_SCORING = (
    "judge",
    "protocol",
    "held_out",
    "num_samples",
    "scoring",
    "data_sol",
    "data_reverse_ppl",
)
_OF_A_SEED = (
    "run",
    "sampler",
    "tuned",
    "weights",
    "defaults",
    "sampler_code",
    "text",
    "sol",
    "reverse_ppl",
    "gppl",
    "entropy",
)
_ENOUGH_SEEDS, _EQUAL_TIME, _TOLD = 3, 1.15, 3


class Measured(NamedTuple):
    """A setting's row of results, and its estimate, which is None if a seed wrote nothing."""

    row: Result
    estimate: Estimate | None


def pooled(seeds: Sequence[Result]) -> Measured:
    """Pools the results of one setting over its training seeds.

    Args:
      seeds: each seed's result, from `Evaluator.score`.

    Returns:
      The pooled row, with intervals over seeds and samples, and its estimate.
    """
    first, passes = seeds[0], float(np.mean([seed["passes"] for seed in seeds]))
    row: Result = {key: first[key] for key in _OF_THE_SETTING + _OF_THE_SCORING if key in first} | {
        "passes": int(passes) if passes.is_integer() else passes,
        "seeds": len(seeds),
        "warnings": [text for seed in seeds for text in seed["warnings"]],
        "each_seed": [{key: seed.get(key) for key in _OF_A_SEED} for seed in seeds],
    }
    if not all(seed.get("sol") for seed in seeds):
        return Measured(row, None)
    estimate, names = Estimate.of(seeds), ("entropy", *(n for n in kinds.of(Score) if n in first))
    row |= {name: float(np.mean([seed[name] for seed in seeds])) for name in names}
    row |= estimate.sol.results("sol") | estimate.reverse_ppl.results("reverse_ppl")
    row["gppl"] = float(np.exp(np.log([seed["gppl"] for seed in seeds]).mean()))
    return Measured(row | {"distinct": round(row["distinct"])}, estimate)


def over_seeds(
    name: str, runs: Sequence[Run], evaluator: Evaluator, options: Json, trials: int
) -> Measured:
    """Tunes and scores each run of a setting, and pools the results.

    One search for all the seeds would be cheaper, but its luck would then pass for a difference
    between settings.

    Args:
      name: the row's `model`.
      runs: a run for each training seed.
      evaluator: samples and scores the runs.
      options: the sampler's options that are fixed.
      trials: the number of settings that each search may score.

    Returns:
      The result of `pooled`.
    """
    seeds = []
    for run in runs:
        tuned = evaluator.tuned(run, trials, **options)
        seeds.append(evaluator.score(name, run, **options, **tuned) | {"tuned": tuned})
    return pooled(seeds)


def _own_steps(group: Group) -> list[int]:
    steps = group.sampler.get("num_steps")
    return [steps] if steps else list(group.runs[0].metadata.eval_steps)


def _steps_within(rival: Result, group: Group, evaluator: Evaluator) -> int:
    """Finds the most steps that a group can take in a rival's passes, or else its fewest.

    The rival's own count of steps comes first, since it usually takes the same passes.
    """
    run, passes = group.runs[0], rival["passes"]
    if group.sampler.get("num_steps") or sampler_of(run).by_token:
        return _own_steps(group)[0]

    def taken(steps: int) -> float:
        return evaluator.passes(run, **group.sampler | {"num_steps": steps})

    if taken(rival["steps"]) == passes:
        return int(rival["steps"])
    steps = max(math.floor(passes), 1)
    while steps > 1 and taken(steps) > passes:
        steps = max(math.floor(steps * passes / taken(steps)), 1)
    return steps


def _measured(group: Group, steps: int, evaluator: Evaluator, trials: int) -> Measured:
    times = [history.train_seconds([run]) for run in group.runs]
    seconds = None if None in times else round(sum(filter(None, times)) / len(times), 1)
    options = group.sampler | {"num_steps": steps}
    row, estimate = over_seeds(group.model, group.runs, evaluator, options, trials)
    known = {"name": group.name, "setting": group.setting or None, "train_seconds": seconds}
    return Measured(row | known, estimate)


def _judged(
    group: Group,
    baseline: Sequence[Measured],
    evaluator: Evaluator,
    trials: int,
    further_steps: Sequence[int],
) -> list[Result]:
    """Scores a group within the passes of each row of the baseline, and adds the verdicts."""
    rivals = collections.defaultdict(list)
    for rival in baseline:
        rivals[_steps_within(rival.row, group, evaluator)].append(rival)
    rows = []
    for steps in sorted({*rivals, *further_steps}):
        row, estimate = _measured(group, steps, evaluator, trials)
        nearest = min(
            rivals.get(steps, ()), key=lambda r: abs(r.row["passes"] - row["passes"]), default=None
        )
        if estimate and nearest and nearest.estimate:
            row |= verdicts.against(estimate, nearest.estimate, len(rivals))
            row["baseline_passes"] = nearest.row["passes"]
        rows.append(row)
    return rows


def _passes(rows: Sequence[Result]) -> str:
    """Names the passes of some rows, as in "1 and 2 passes" or "17 passes against 2"."""
    own, other = (
        sentences.listed([f"{row[key]:.3g}" for row in rows])
        for key in ("passes", "baseline_passes")
    )
    return f"{own} pass{'es' * (own != '1')}" + f" against {other}" * (own != other)


def _told(rows: Sequence[Result], baseline: str) -> str:
    """Puts one group's verdicts into a sentence."""
    by_verdict = collections.defaultdict(list)
    for row in rows:
        by_verdict[sentences.verdict(row)].append(row)
    parts = []
    for verdict, found in by_verdict.items():
        ratios = sentences.listed([shown("ratio", row["ratio"]) for row in found])
        parts.append(f"{verdict} at {_passes(found)}, with {ratios} times the SOL")
    return f"Against {baseline}, {rows[0]['name']} is {'; and '.join(parts)}."


def _summary(
    groups: Sequence[Group], rows: Sequence[Result], controls: Sequence[Result]
) -> Iterator[str]:
    """Yields the best rival's verdict, then the strongest control, then all that qualifies them."""
    judged = [[r for r in rows if r["name"] == g.name and "ratio" in r] for g in groups]
    judged = sorted(
        filter(None, judged),
        key=lambda own: min((row["verdict"] != verdicts.BETTER, row["ratio"]) for row in own),
    )
    if judged:
        yield _told(judged[0], groups[0].name)
    elif len(groups) == 1:
        yield "These runs differ only by seed, so there is nothing to rank."
    else:
        yield "There is no verdict, because some runs wrote nothing that can be scored."
    yield from sentences.of_controls([*controls, *rows])
    yield from (_told(own, groups[0].name) for own in judged[1:_TOLD])
    if judged[_TOLD:]:
        yield f"The table has {len(judged[_TOLD:])} more."
    for own in judged[:_TOLD]:
        times = own[0]["train_seconds"], rows[0]["train_seconds"]
        if all(times) and not 1 / _EQUAL_TIME < times[0] / times[1] < _EQUAL_TIME:
            share = times[0] / times[1]
            yield f"The runs of {own[0]['name']} trained {share:.2g} times as long."
    if judged and min(len(group.runs) for group in groups) < _ENOUGH_SEEDS:
        yield (
            f"A claim about a method needs {_ENOUGH_SEEDS} seeds a side; train more with "
            "--sweep=seed=0,1,2."
        )


def compare(
    groups: Sequence[Group], evaluator: Evaluator, num_steps: int | None, trials: int
) -> Findings:
    """Compares each group with the first, at the passes that the first one takes.

    Args:
      groups: the runs, grouped by setting. The first group is the baseline.
      evaluator: samples and scores the runs.
      num_steps: one count of steps for the baseline; None for every group's `eval_steps`.
      trials: the number of sampler settings to try for each run and row, on validation data.

    Returns:
      The table with its verdicts, the plots and the summary.
    """
    first, *others = groups
    baseline = [
        _measured(first, n, evaluator, trials)
        for n in ([num_steps] if num_steps else _own_steps(first))
    ]
    tables = [[row | ({"verdict": BASELINE} if others else {}) for row, _ in baseline]]
    tables += [
        _judged(g, baseline, evaluator, trials, () if num_steps else _own_steps(g)) for g in others
    ]
    rows, controls = [row for own in tables for row in own], evaluator.tuned_controls(trials)
    everything, part = [*controls, *rows], evaluator.settings.held_out
    columns = ("model", "setting", "steps", "passes", *SCORE_COLUMNS, *scores.columns("main"))
    columns += ("train_seconds", "ratio", "verdict", "objections")
    details = ("ratio_interval", "reverse_ppl_interval", "tuned", *scores.columns("detail"))
    return Findings(
        "Comparison",
        everything,
        [Table(f"On {part} text, judged by {evaluator.judge_name}", everything, columns, details)],
        [
            Plot(
                "passes",
                "SOL by passes",
                rows,
                "passes",
                "sol",
                ("name",),
                log="xy",
                marks=controls,
            )
        ],
        [run for group in groups for run in group.runs],
        note=f"Each seed of a row, and each n-gram model, had {trials} trials of its sampler's "
        "settings on validation text. Intervals are 95%, over samples and any training seeds. The "
        "ratio is to the baseline's SOL. Training seconds include a run's teachers and its init.",
        summary=list(_summary(groups, rows, controls)),
        featured=[own[-1] for own in tables],
    )
