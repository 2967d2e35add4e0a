"""Comparing runs at the data's entropy, over their seeds."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from fixedpoint_flow.evaluation import verdicts
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.evaluation.groups import Group
from fixedpoint_flow.evaluation.verdicts import Estimate
from fixedpoint_flow.reports import sentences
from fixedpoint_flow.reports.findings import Findings, Plot, Result, Table, curves_of
from fixedpoint_flow.runs import history
from fixedpoint_flow.scores import base as scores
from fixedpoint_flow.scores.base import Score
from fixedpoint_flow.support import kinds

BASELINE = "baseline"
_COLUMNS = ("model", "setting", "steps", "seeds", "matched_gppl", "matched_interval", "entropy")
_COLUMNS_AFTER = ("self_bleu", "passes", "train_seconds", "ratio", "verdict")
_OF_A_SEED = ("run", "weights", "defaults", "sampler_code", "text", "gppl", "entropy")
_OF_A_SEED_MATCHED = ("matched", "matched_gppl", "matched_entropy")
_ENOUGH_SEEDS, _EQUAL_TIME, _TOLD = 3, 1.15, 3


def _pooled(rows: Sequence[Result]) -> Result:
    """Pools the seeds of a setting into one result, with every figure at the data's entropy."""
    first, scored = rows[0], all("matched_gppl" in row for row in rows)
    pooled = {key: first.get(key) for key in ("model", "steps", "iterations", "passes", "sampler")}
    pooled = {k: v for k, v in pooled.items() if v is not None} | {"steps": first["steps"]}
    pooled["warnings"] = [text for row in rows for text in row["warnings"]]
    if not scored:
        return pooled | {"gppl": None, "entropy": None}

    def mean(key: str) -> float:
        return float(np.mean([row[f"matched_{key}"] for row in rows]))

    gppl = float(np.exp(Estimate.of(rows).values.mean()))
    matched = all(row["matched"] for row in rows)
    return pooled | {
        **{key: first[key] for key in ("judge", "protocol", "num_samples", "scoring", "texts")},
        "gppl": gppl,
        "entropy": mean("entropy"),
        "matched_gppl": gppl,
        "matched_entropy": mean("entropy"),
        "matched": matched,
        "matched_interval": first["matched_interval"],
        **{name: mean(name) for name in kinds.of(Score) if f"matched_{name}" in first},
        "distinct": round(mean("distinct")),
        "curve": first.get("curve", []),
    }


def over_seeds(rows: Sequence[Result]) -> tuple[Result, Estimate | None]:
    """Pools the results of one setting over its training seeds.

    Args:
      rows: each seed's result, from `Evaluator.measure`.

    Returns:
      The pooled result with its interval, and its estimate. The estimate is None if a seed has no
      score.
    """
    row = _pooled(rows) | {
        "seeds": len(rows),
        "runs": {s["run"]: [s.get("matched_gppl"), s.get("matched_entropy")] for s in rows},
        "each_seed": [
            {key: seed.get(key) for key in _OF_A_SEED + _OF_A_SEED_MATCHED} for seed in rows
        ],
    }
    if not row["gppl"]:
        return row, None
    estimate = Estimate.of(rows)
    interval = verdicts.interval(estimate) if row["matched"] else None
    return row | {"matched_interval": interval}, estimate


def _measured(
    group: Group, evaluator: Evaluator, num_steps: int | None
) -> Iterator[tuple[Result, Estimate | None]]:
    times = [history.train_seconds([run]) for run in group.runs]
    seconds = None if None in times else round(sum(filter(None, times)) / len(times), 1)
    known = {"name": group.name, "setting": group.setting or None, "train_seconds": seconds}
    for steps in [num_steps] if num_steps else group.runs[0].metadata.eval_steps:
        seeds = [evaluator.measure(group.model, run, num_steps=steps) for run in group.runs]
        row, estimate = over_seeds(seeds)
        yield row | known, estimate


def _told(rows: Sequence[Result], baseline: Result) -> str:
    """Puts one group's verdicts into a sentence."""
    by_verdict = collections.defaultdict(list)
    for row in rows:
        by_verdict[row["verdict"]].append(row)
    parts = []
    for verdict, found in by_verdict.items():
        ratios = sentences.listed([f"{row['ratio']:.2f}" for row in found])
        parts.append(f"{verdict} in {sentences.steps_of(found)} ({ratios} times the gPPL)")
    text = f"Against {baseline['name']}, {rows[0]['name']} is {sentences.listed(parts)}."
    own, other = rows[0]["train_seconds"], baseline["train_seconds"]
    if own and other and not 1 / _EQUAL_TIME < own / other < _EQUAL_TIME:
        text += f" It trained {own / other:.2g} times as long."
    return text


def _summary(groups: Sequence[Group], rows: Sequence[Result]) -> Iterator[str]:
    judged = [[r for r in rows if r["name"] == g.name and "ratio" in r] for g in groups]
    judged = sorted(filter(None, judged), key=lambda own: min(row["ratio"] for row in own))
    yield from (_told(own, rows[0]) for own in judged[:_TOLD])
    if judged[_TOLD:]:
        yield f"The table has {len(judged[_TOLD:])} more, with higher gPPLs."
    if len(groups) == 1:
        yield "These runs differ only by seed, so there is nothing to rank."
    elif not judged:
        yield "No other run shares a count of steps with the first; set one by --num_steps."
    elif min(len(group.runs) for group in groups) < _ENOUGH_SEEDS:
        yield (
            f"With fewer than {_ENOUGH_SEEDS} seeds a side, only a large gap can be told from "
            "chance; train more with --sweep=seed=0,1,2."
        )


def compare(groups: Sequence[Group], evaluator: Evaluator, num_steps: int | None) -> Findings:
    """Compares each group with the first, at each count of steps that the two share.

    Args:
      groups: the runs, grouped by setting. The first group is the baseline.
      evaluator: samples and scores the runs.
      num_steps: one count of steps; None for each group's `eval_steps`.

    Returns:
      The table with its verdicts, the plots and the summary.
    """
    measured = [list(_measured(group, evaluator, num_steps)) for group in groups]
    baseline = {row["steps"]: estimate for row, estimate in measured[0] if estimate}
    for own in measured[1:]:
        shared = [(row, estimate) for row, estimate in own if estimate and row["steps"] in baseline]
        for row, estimate in shared:
            row.update(verdicts.against(estimate, baseline[row["steps"]], len(shared)))
    for row, _ in measured[0] if measured[1:] else ():
        row["verdict"] = BASELINE
    rows = [row for own in measured for row, _ in own]
    data, *ngrams = evaluator.controls
    real = {"matched_gppl": data["gppl"], "matched_interval": data["gppl_interval"]}
    controls = [data | real, *(_pooled([row]) for row in ngrams)]
    everything, matched = [*controls, *rows], [row for row in rows if row.get("matched")]
    title = f"At the data's entropy, judged by {evaluator.judge_name}"
    columns = (*_COLUMNS, *scores.columns("main"), *_COLUMNS_AFTER)
    details = [name for name in scores.columns("detail") if name not in columns]
    by_steps = Plot(
        "steps", "gPPL at the data's entropy", matched, "steps", "matched_gppl", ("name",)
    )
    curves = Plot("curves", "gPPL against entropy, first seed", curves_of(rows), "entropy", "gppl")
    return Findings(
        "Comparison",
        everything,
        [Table(title, everything, columns, ("ratio_interval", *details))],
        [
            by_steps._replace(log="xy", marks=[r for r in controls if r.get("matched", True)]),
            curves._replace(series=("name",), panel="steps", marks=controls[:1]),
        ],
        [run for group in groups for run in group.runs],
        note="Intervals are 95%, over samples and, where there are several, training seeds. The "
        "ratio is to the baseline's gPPL. Training seconds include a run's teachers and its init.",
        summary=[*_summary(groups, rows), *sentences.of_scores(everything)],
        featured=[own[-1][0] for own in measured],
    )
