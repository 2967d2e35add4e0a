"""Comparing settings by SOL, each with a tuned sampler and over its seeds."""

from collections.abc import Sequence

import numpy as np

from fixedpoint_flow.evaluation import rivals, verdicts
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.evaluation.groups import Group
from fixedpoint_flow.evaluation.rivals import Measured
from fixedpoint_flow.evaluation.verdicts import Estimate
from fixedpoint_flow.reports import sentences
from fixedpoint_flow.reports.findings import Findings, Plot, Result, Table, shown
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores import base as scores
from fixedpoint_flow.scores.base import Score
from fixedpoint_flow.support import kinds
from fixedpoint_flow.support.options import Json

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


def pooled(seeds: Sequence[Result]) -> Measured[Estimate]:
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
) -> Measured[Estimate]:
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


def _ratios(rows: Sequence[Result]) -> str:
    return f"{sentences.listed([shown('ratio', row['ratio']) for row in rows])} times the SOL"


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
    referee = rivals.Referee(
        evaluator.passes,
        lambda name, runs, options: over_seeds(name, runs, evaluator, options, trials),
        verdicts.against,
    )
    tables = rivals.tables(groups, referee, num_steps)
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
        summary=list(rivals.summary(tables, _ratios, sentences.of_controls(everything))),
        featured=[own[-1] for own in tables],
    )
