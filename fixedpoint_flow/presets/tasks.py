"""The experiment of a task of one's own, with settings that suit short rows of few tokens."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from fixedpoint_flow.data.generated import Generator
from fixedpoint_flow.data.tokenizer import CHARACTERS
from fixedpoint_flow.presets import shared, stages
from fixedpoint_flow.presets.shared import choose
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks.base import ScoreFunction


def _stage(preset: str, kind: str) -> ConfigDict:
    """Fits a method's stage to a task: random latents, the posterior head, and short samplers.

    A teacher's times follow from its latents, and it samples with new noise in every step.
    """
    stage = stages.stage(preset, kind)
    if kind in ("teacher", "search"):
        changes = shared.token_posterior(preset)
        stage.latents = changes.pop("latents")
        stage.update(choose(preset, changes, quick=dict(steps=2000)))
    if kind == "teacher":
        stage.latents.dim = 32
        stage.flow.update(time_loc=placeholder(float), time_scale=0.5)
        stage.network.update(positions=True, reads_evidence=True)
        stage.loss.plain = True
        stage.sample.renoise = 1.0
    if kind in ("teacher", "elf_star"):
        stage.sample.update(temperature=1.0, churn=0.0, random_grid=False)
    if kind == "online":
        stage.loss.max_evals = 2
    if kind in ("online", "offline") and preset == "quick":
        stage.update(steps=600, batch_size=64, muon_rate=3e-3, adam_rate=1.5e-3)
    if kind == "autoregressive" and "epoch_limit" in stage:
        del stage.epoch_limit  # That limit is for free text, which it soon recites.
    if not stage.parent:
        stage.update(full_vocabulary=False)
        stage.update({} if kind in ("autoregressive", "search") else dict(eval_steps=(1, 4, 16)))
        stage.update(choose(preset, quick=dict(batch_size=64)))
    return stage


def task(
    preset: str,
    *methods: str,
    source: str | Generator,
    packing: str,
    length: int,
    scores: ScoreFunction | None = None,
    **data: object,
) -> ConfigDict:
    """Puts together an experiment that trains some methods on your own task.

    Args:
      preset: smoke, quick, gpu or paper.
      *methods: the kinds of built-in methods, such as "online" or "mdlm". Their teachers are added.
      source: a file or data set, or a function that yields texts or pairs of texts.
      packing: "examples" for whole texts, "pairs" for a source and its target, or "aligned" for a
        target that fills the blank cells of its source.
      length: the number of tokens in a row.
      scores: a function of `(prompts, samples, references)` that returns scores by name.
      **data: further keys of the section `data`, such as `test` or `tokenizer`, which is
        "characters" by default.

    Returns:
      The settings that an experiment file's `get_config` returns. Each stage is a section under the
      name of its method.
    """
    config = ConfigDict(shared.experiment(preset))
    if not methods:
        raise UserError('presets.task needs a method after the preset, such as "online"')
    if unknown := [key for key in data if key not in config.data]:
        raise UserError(
            f"presets.task takes no {unknown[0]}=; it takes scores, and {', '.join(config.data)}"
        )
    sections = {kind: _stage(preset, kind) for kind in stages.with_teachers(preset, *methods)}
    config.update(sections, stages=tuple(sections))
    columns = (
        dict(column="source", target_column="target") if tasks.resolve(packing).has_targets else {}
    )
    usual = dict(columns, tokenizer=CHARACTERS, split="auto")
    with config.ignore_type():
        config.data.update(usual | data, source=source, packing=packing, length=length)
    if scores:
        config.eval.scores = scores
    config.eval.num_samples = max(config.eval.num_samples, 64)
    return config
