"""How often `--mode=compare` finds a winner among runs that differ only by seed.

python benchmarks/calibration.py [--workdir=runs/calibration] [--comparisons=20] [--first_seed=300]

It trains two `smoke` teachers for each comparison. With one seed a side, no run is in two
comparisons; with more, each comparison draws from them all. Then it compares three teachers with
three that had a tenth of the updates. Each result is a line of JSON.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags, logging

from fixedpoint_flow import presets
from fixedpoint_flow.evaluation import comparison, tuning, verdicts
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.evaluation.groups import Group
from fixedpoint_flow.hardware import runtime
from fixedpoint_flow.jobs.compare import evaluator_for
from fixedpoint_flow.jobs.train import train
from fixedpoint_flow.runs.run import Run

WORKDIR = flags.DEFINE_string("workdir", "runs/calibration", "Where the runs go.")
COMPARISONS = flags.DEFINE_integer("comparisons", 20, "For each count of seeds.", lower_bound=3)
STEPS = flags.DEFINE_integer("steps", presets.teacher("smoke").steps, "Updates.", lower_bound=10)
NUM_STEPS = flags.DEFINE_integer("num_steps", None, "One count of steps to compare at.", 1)
FIRST_SEED = flags.DEFINE_integer("first_seed", 300, "Seeds below 300 served to set the rule.", 0)
TRIALS = flags.DEFINE_integer("trials", tuning.TRIALS, "Sampler settings to try.", lower_bound=0)


def _teacher(seed: int, steps: int) -> Run:
    settings = {"seed": seed, "teacher.steps": steps, "compute.watch.times": 0}
    settings["compute.fast_compile"] = False
    return train("teacher:smoke", settings, workdir=WORKDIR.value)


def _verdicts(
    baseline: Sequence[Run], other: Sequence[Run], evaluator: Evaluator
) -> dict[int, str]:
    sides = [Group(list(runs), {"side": side}) for side, runs in enumerate((baseline, other))]
    rows = comparison.compare(sides, evaluator, NUM_STEPS.value, TRIALS.value).rows
    return {row["steps"]: row["verdict"] for row in rows if "ratio" in row}


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    runtime.start(cpu_devices=0)
    count = COMPARISONS.value
    runs = [_teacher(FIRST_SEED.value + i, STEPS.value) for i in range(2 * count)]
    evaluator = evaluator_for(runs, Path(WORKDIR.value), held_out="test")
    assert isinstance(evaluator, Evaluator)
    options = {"num_steps": NUM_STEPS.value or runs[0].metadata.eval_steps[-1]}
    pooled = comparison.over_seeds("teacher", runs, evaluator, options, TRIALS.value)
    scores = [seed["sol"] for seed in pooled.row["each_seed"]]
    print(json.dumps({"spread_of_log_sol": round(float(np.std(np.log(scores), ddof=1)), 2)}))
    for seeds in (1, 2, 3):
        random, winners = np.random.RandomState(seeds), 0
        for number in range(count):
            drawn = random.permutation(len(runs)) if seeds > 1 else [2 * number, 2 * number + 1]
            chosen = [runs[i] for i in drawn[: 2 * seeds]]
            found = _verdicts(chosen[:seeds], chosen[seeds:], evaluator)
            winners += bool({verdicts.BETTER, verdicts.WORSE} & set(found.values()))
        print(json.dumps({"seeds": seeds, "comparisons": count, "winners": winners}), flush=True)
    brief = [_teacher(FIRST_SEED.value + i, STEPS.value // 10) for i in range(3, 6)]
    print(json.dumps({"a_tenth_of_the_updates": _verdicts(runs[:3], brief, evaluator)}))


if __name__ == "__main__":
    app.run(main)
