"""The paper's claims as pairs of samplers, each tuned alike and scored over seeds."""

import dataclasses
from collections.abc import Sequence

from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.evaluation import comparison, tuning, verdicts
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.reports import sentences
from fixedpoint_flow.reports.findings import Findings, Plot, Result, Table, shown
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.studies.study import Goal, Settings, require_stages
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, Seed, Whole
from fixedpoint_flow.training.pipeline import Pipeline


@dataclasses.dataclass(frozen=True, kw_only=True)
class Claims(Settings):
    """The settings of the study `claims`.

    Attributes:
      seeds: the training seeds.
      samplers: by name, the stage to sample as `model`, and options of `generate`.
      pairs: the names of two samplers to compare, for each claim.
      trials: the number of settings that each sampler tries on validation text.
    """

    seeds: tuple[Seed, ...]
    samplers: Json
    pairs: tuple[tuple[str, ...], ...]
    trials: Whole = tuning.TRIALS

    @property
    def used(self) -> Json:
        """The samplers that some pair names."""
        return {name: self.samplers[name] for pair in self.pairs for name in pair}

    def goals(self, experiment: Experiment) -> Sequence[Goal]:
        for pair in self.pairs:
            if len(pair) != 2 or not set(pair) <= set(self.samplers):
                raise UserError(f"study.pairs has {pair}; name two of {', '.join(self.samplers)}")
        models = [sampler["model"] for sampler in self.used.values()]
        require_stages(experiment, "study.samplers", models)
        seeded = (experiment.variant(seed=seed) for seed in self.seeds)
        return [(each, name) for each in seeded for name in models]


def _told(row: Result) -> str:
    ratio, interval = (shown(key, row[key]) for key in ("ratio", "ratio_interval"))
    verdict = f"{sentences.verdict(row)} with {ratio} times the SOL ({interval})"
    return f"Against {row['against']}, {row['model']} is {verdict}."


def study(pipeline: Pipeline, evaluator: Evaluator, settings: Claims) -> Findings:
    """Compares the first sampler of each pair with the second, over the training seeds.

    Most claims are about what further passes buy, so a pair need not take equal passes.

    Args:
      pipeline: the experiment's pipeline.
      evaluator: samples and scores the runs.
      settings: the section `study`.

    Returns:
      The findings, with a ratio of SOLs and a verdict for each pair.
    """
    seeded = [pipeline.variant(seed=seed) for seed in settings.seeds]
    rows, estimates = [], {}
    trained: dict[str, Run] = {}
    for name, sampler in settings.used.items():
        # A stage that is given, or has a seed of its own, is one run under every seed.
        found = (each.run(sampler["model"]) for each in seeded)
        runs = list({run.metadata.digest: run for run in found}.values())
        trained |= {run.metadata.id: run for run in runs}
        options = {key: value for key, value in sampler.items() if key != "model"}
        row, estimates[name] = comparison.over_seeds(
            name, runs, evaluator, options, settings.trials
        )
        rows.append(row)
    judged = [
        {"model": first, "against": second}
        | verdicts.against(own._replace(passes=other.passes), other)
        for first, second in settings.pairs
        if (own := estimates[first]) and (other := estimates[second])
    ]
    controls, verdict = (
        evaluator.tuned_controls(settings.trials),
        ("ratio", "ratio_interval", "verdict", "objections"),
    )
    columns = ("model", "steps", "passes", *comparison.SCORE_COLUMNS, "distinct")
    return Findings(
        "The paper's claims",
        [*controls, *rows, *judged],
        [
            Table("Ratios of SOL", judged, ("model", "against", *verdict)),
            Table("Scores", [*controls, *rows], columns, ("tuned",)),
        ],
        [Plot("passes", "SOL by passes", rows, "passes", "sol", log="xy", marks=controls)],
        list(trained.values()),
        note="Intervals are 95% for each pair alone, over samples and training seeds.",
        summary=[_told(row) for row in judged],
    )
