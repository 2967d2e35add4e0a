"""Quality against distillation time, for online.py and online_fast.py from one teacher.

  python benchmarks/distillation.py [--workdir=runs] [--seeds=0,1,2] [--num_samples=512]
    [--steps=N] [--set=KEY=VALUE]

It prints a JSON object for each student and count of steps, then their means over the seeds, and
draws `distillation.png` in the workdir. The routes take turns, since a machine's speed drifts.
"""

import dataclasses
import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from absl import app, flags, logging

from fixedpoint_flow.config import overrides
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.hardware import runtime
from fixedpoint_flow.reports import figures
from fixedpoint_flow.reports.findings import Plot, Result
from fixedpoint_flow.runs.generation import generate
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores.scoring import Scorer
from fixedpoint_flow.training.pipeline import Pipeline

# Each experiment, and its share of online.py's updates. Every student runs a whole schedule.
_STUDENTS = (("online_fast", 0.5), ("online", 1), ("online_fast", 1), ("online", 0.5))
_MEANS = ("train_seconds", "gppl", "entropy", "matched_gppl", "matched_entropy", "matched_distinct")
_MOST_PRIOR, _HALVINGS = 4.0, 7

_WORKDIR = flags.DEFINE_string("workdir", "runs", "Runs found here are used with their own times.")
_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "The students' seeds.")
_SETTINGS = flags.DEFINE_multi_string("set", [], "KEY=VALUE: a setting of both experiments.")
_STEPS = flags.DEFINE_integer(
    "steps", None, "Updates of online.py's whole schedule.", lower_bound=2
)
_SAMPLES = flags.DEFINE_integer("num_samples", 512, "Texts behind each score.", lower_bound=1)
flags.register_validator(_SEEDS, lambda v: v and all(map(str.isdigit, v)), "must be whole numbers")


def texts(run: Run, steps: int, count: int, prior: float = 1.0) -> list[str]:
    """Samples whose decoder leans `prior` times as far as usual to common tokens."""
    params = {**run.model.params, "unembed_bias": prior * run.model.params["unembed_bias"]}
    leaning = dataclasses.replace(run, model=run.model.replace(params=params))
    return run.texts(generate(jax.random.key(0), leaning, count, num_steps=steps))


def matching_prior(run: Run, steps: int, count: int, scorer: Scorer, entropy: float) -> float:
    """The prior that gives this entropy. Guidance moves a student's too little for that."""
    low, high = 0.0, _MOST_PRIOR
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        too_varied = scorer.entropy(texts(run, steps, count, middle)) > entropy
        low, high = (middle, high) if too_varied else (low, middle)
    return (low + high) / 2


def _scores(run: Run, scorer: Scorer, entropy: float) -> Iterator[Result]:
    for steps in run.metadata.eval_steps:
        prior = matching_prior(run, steps, _SAMPLES.value, scorer, entropy)
        usual, matched = (scorer.score(texts(run, steps, _SAMPLES.value, p)) for p in (1.0, prior))
        row = {"steps": steps, "prior": prior}
        for key in ("gppl", "entropy", "distinct"):
            row |= {key: usual[key], f"matched_{key}": matched[key]}
        yield row


def _means(rows: list[Result]) -> Iterator[Result]:
    keys = ("steps", "model", "updates")

    def identity(row: Result) -> tuple[object, ...]:
        return tuple(row[key] for key in keys)

    for values, group in itertools.groupby(sorted(rows, key=identity), identity):
        seeds = list(group)
        matched = [row["matched_gppl"] for row in seeds]
        mean = {key: statistics.mean(row[key] for row in seeds) for key in _MEANS}
        spread = {"seed": "mean", "matched_gppl_interval": [min(matched), max(matched)]}
        yield dict(zip(keys, values, strict=True)) | mean | spread


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"stray argument {argv[1]!r}")
    logging.set_verbosity(logging.WARNING)
    workdir = Path(_WORKDIR.value).expanduser()
    changes = [f"--config.{setting}" for setting in _SETTINGS.value]
    pipelines = {
        name: Pipeline(Experiment.parse(overrides.load(name, changes)), workdir)
        for name, _ in _STUDENTS
    }
    first = pipelines["online"]
    runtime.start(first.experiment.compute.cpu_devices)
    scorer = Evaluator(
        dataclasses.replace(first.experiment.eval, num_samples=_SAMPLES.value), first.corpus
    ).scorer
    entropy = scorer.entropy(texts(first.run("teacher"), 32, _SAMPLES.value))
    rows = []
    for seed, (name, share) in itertools.product(map(int, _SEEDS.value), _STUDENTS):
        updates = int(share * (_STEPS.value or first.experiment.stages["online"].steps))
        run = pipelines[name].variant(**{name: {"steps": updates, "seed": seed}}).run(name)
        student = {"model": name, "updates": updates, "seed": seed}
        for scores in _scores(run, scorer, entropy):
            rows.append(student | {"train_seconds": run.metadata.train_seconds} | scores)
            print(json.dumps(rows[-1]), flush=True)
    means = list(_means(rows))
    print(*map(json.dumps, means), sep="\n")
    title = f"gPPL at the teacher's entropy, {entropy:.2f}"
    shown = ("gppl", "gppl_interval", "entropy")
    points = [mean | {key: mean[f"matched_{key}"] for key in shown} for mean in means]
    plot = Plot("distillation", title, points, "train_seconds", "gppl", panel="steps")
    (workdir / "distillation.png").write_bytes(figures.render(plot).get("png", b""))


if __name__ == "__main__":
    app.run(main)
