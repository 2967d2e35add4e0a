"""A trained teacher and student against the exact answers for a Markov chain.

Three things are kept apart: convergence to the learned fixed point, the distance of the iterates
from the Bayes denoiser, and the quality of samples.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.core.flow import jump, row_sum, row_times
from fixedpoint_flow.core.sampling import sample_flow
from fixedpoint_flow.core.solvers import fixed_point, relative_distance
from fixedpoint_flow.core.times import time_grid
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.data import markov
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.reports.findings import Findings, Plot, Result, Table, describe
from fixedpoint_flow.runs.generation import sample_tokens
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores import metrics
from fixedpoint_flow.scores.oracle import Oracle, transition_distance
from fixedpoint_flow.studies import states
from fixedpoint_flow.studies.study import Goal, Settings
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Count, Json, Positive, Share
from fixedpoint_flow.training.pipeline import Pipeline

_JUMPS = ((0.0, 0.25), (0.25, 0.5), (0.0, 0.5), (0.5, 1.0), (0.25, 1.0), (0.0, 1.0))
_TABLED_ITERATIONS = (1, 2, 4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OracleSettings(Settings):
    """The settings of the study `oracle`.

    Attributes:
      examples: the most held-out rows to use.
      times: the flow times at which the teacher is iterated.
      max_evals: the number of those iterations.
      guidance: the guidance scale of both models.
      flow_steps: the counts of steps that the flows are sampled with.
      fine_steps: the number of Euler steps that a student's jump is compared with.
      fine_evals: the teacher's calls in each of those steps.
    """

    examples: Count
    times: tuple[Share, ...]
    max_evals: Count
    guidance: Positive
    flow_steps: tuple[Count, ...]
    fine_steps: Count
    fine_evals: Count

    def goals(self, experiment: Experiment) -> Sequence[Goal]:
        student, data = experiment.stages[experiment.order[-1]], experiment.data
        if not student.parent or student.method.sampler.one_time:
            raise UserError("the oracle needs a flow map as the last of its stages")
        latents = experiment.stages[student.parent].latents
        is_plain = not (data.task.has_edges or data.task.has_targets)
        if data.source != markov.NAME or not (is_plain and latents) or latents.reads_context:
            raise UserError("the oracle needs data.source=markov, windows and random latents")
        return [(experiment, student.parent), (experiment, student.name)]


def _iterates(shared: Tree, x: Array, *, calls: int) -> dict[str, Array]:
    teacher, oracle, t, cond = shared
    f, bayes = states.iteration(teacher, x, t, cond), oracle.denoise(x, t, x)
    trace = fixed_point(f, jnp.zeros_like(x), max_evals=calls, record=lambda z: z).trace

    def rms(a: Array, b: Array) -> Array:
        return jnp.sqrt(row_sum((a - b) ** 2) / a[0].size)

    return {
        "residual": jax.vmap(relative_distance)(trace[:-1], trace[1:]).T,
        "to_fixed_point": jax.vmap(rms, (0, None))(trace[1:], trace[-1]).T,
        "to_bayes": jax.vmap(rms, (0, None))(trace[1:], bayes).T,
    }


def _jump_errors(shared: Tree, x: Array, *, steps: int, calls: int) -> dict[str, Array]:
    teacher, student, oracle, s, t, cond = shared
    landed = jump(student.two_time(x, row_times(s, x), row_times(t, x), cond), x, s, t)
    follow = functools.partial(
        sample_flow,
        jax.random.key(0),
        x0=x,
        grid=jnp.linspace(s, t, steps + 1),
        cond=cond,
        noise_scale=0.0,
        min_gap=0.0,
    )
    learned, exact = follow(teacher.denoise, max_evals=calls).x, follow(oracle.denoise).x
    return {
        "to_teacher_flow": relative_distance(landed, learned),
        "to_true_flow": relative_distance(landed, exact),
        "teacher_to_true_flow": relative_distance(learned, exact),
        "same_tokens": jnp.mean(oracle.nearest(landed) == oracle.nearest(learned), axis=1),
    }


def _quality(name: str, steps: int | None, tokens: np.ndarray, chain: markov.Chain) -> Result:
    tokens = np.minimum(tokens, len(chain.start) - 1)
    nll = chain.nll(tokens).mean(axis=1)
    return {
        "measure": "samples",
        "model": name,
        "steps": steps,
        "nll": float(nll.mean()),
        "nll_interval": metrics.bootstrap(nll, np.ones(len(nll))).tolist(),
        "entropy": float(np.mean([metrics.entropy(row) for row in tokens])),
        "transition_distance": transition_distance(chain, tokens),
    }


def _samples(
    runs: Mapping[str, Run], oracle: Oracle, evaluator: Evaluator, settings: OracleSettings
) -> list[Result]:
    assert evaluator.corpus
    count, seed = evaluator.settings.num_samples, evaluator.settings.seed
    length = evaluator.corpus.length
    key, chain, flow = jax.random.key(seed), oracle.chain, next(iter(runs.values())).model.flow
    rows = [_quality("data", None, chain.sample(seed, count, length), chain)]
    x0 = oracle.noise_scale * jax.random.normal(key, (count, length, oracle.table.shape[1]))
    for steps in settings.flow_steps:
        grid = time_grid(steps, flow.quantile)
        x = sample_flow(key, oracle.denoise, x0, grid, noise_scale=oracle.noise_scale).x
        rows.append(_quality("oracle", steps, np.asarray(oracle.nearest(x)), chain))
    for name, run in runs.items():
        options: Json = {"guidance": settings.guidance, "length": length}
        options |= {"churn": 0.0} if run.model.one_time else {}
        for steps in settings.flow_steps if run.model.one_time else run.metadata.eval_steps:
            rows.append(
                _quality(
                    name,
                    steps,
                    sample_tokens(key, run, count, num_steps=steps, **options)[0],
                    chain,
                )
            )
    return rows


def _told(row: Result) -> str:
    return f"The exact NLL / entropy of {describe(row)} is {row['nll']:.2f} / {row['entropy']:.2f}."


def study(pipeline: Pipeline, evaluator: Evaluator, settings: OracleSettings) -> Findings:
    """Compares the last stage and its teacher with the exact answers for the Markov chain.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: gives the text, the seed and the number of samples.
      settings: the section `study`.

    Returns:
      The findings on the samples, the teacher's iterates and the student's jumps.
    """
    runs = {name: pipeline.run(name) for _, name in settings.goals(pipeline.experiment)}
    (teacher_name, taught_by), (student_name, learner) = runs.items()
    teacher, student = taught_by.model, learner.model
    table = jnp.asarray(teacher.table[: len(markov.WORDS)])
    oracle = Oracle(markov.chain(), table, teacher.flow.noise_scale)
    _, state = states.held_out(taught_by, evaluator, settings.examples)
    cond = {"guidance": np.float32(settings.guidance)}
    size = devices.rows_at_a_time(pipeline.experiment.data.length)

    iterates = []
    for t in settings.times:
        shared: Tree = teacher, oracle, np.float32(t), cond
        found = devices.map_rows(_iterates, shared, state(t), size, calls=settings.max_evals)
        iterates += [
            {"measure": "iterates", "model": teacher_name, "t": float(t), "iteration": j + 1}
            | {key: float(values[:, j].mean()) for key, values in found.items()}
            for j in range(settings.max_evals)
        ]
    jumps = []
    steps, calls = settings.fine_steps, settings.fine_evals
    for s, t in _JUMPS:
        shared = teacher, student, oracle, np.float32(s), np.float32(t), cond
        found = devices.map_rows(_jump_errors, shared, state(s), size, steps=steps, calls=calls)
        row = {"measure": "jumps", "model": student_name, "s": s, "t": t}
        jumps.append(row | {key: float(values.mean()) for key, values in found.items()})
    samples = _samples(runs, oracle, evaluator, settings)

    shown = [r for r in iterates if r["iteration"] in (*_TABLED_ITERATIONS, settings.max_evals)]
    errors = ("to_teacher_flow", "to_true_flow", "teacher_to_true_flow", "same_tokens")
    tables = [
        Table(
            "Samples",
            samples,
            ("model", "steps", "nll", "nll_interval", "entropy", "transition_distance"),
        ),
        Table(
            "The teacher's iterates",
            shown,
            ("t", "iteration", "residual", "to_fixed_point", "to_bayes"),
        ),
        Table("The student's jump from s to t", jumps, ("s", "t", *errors)),
    ]
    by_steps = functools.partial(Plot, rows=samples[1:], x="steps", log="xy", marks=samples[:1])
    by_call = functools.partial(Plot, rows=iterates, x="iteration", series=("t",))
    plots = [
        by_steps("nll", "Exact NLL of the samples", y="nll"),
        by_steps("transitions", "Distance from the chain's pairs", y="transition_distance"),
        by_call("residual", "Convergence to the learned fixed point", y="residual"),
        by_call("bayes", "RMS distance from the Bayes denoiser", y="to_bayes", log="xy"),
    ]
    return Findings(
        "Against the exact answer",
        [*samples, *iterates, *jumps],
        tables,
        plots,
        list(runs.values()),
        summary=[_told(row) for row in {row["model"]: row for row in samples}.values()],
        note="NLL is in nats a token under the true chain; lower than the data's means too little "
        "variety. Transition distance is the total variation between pairs of neighbours, and the "
        "data's is the floor that this many samples allow. Jumps are compared, by relative "
        f"distance, with {steps} Euler steps of {calls} teacher calls each.",
    )
