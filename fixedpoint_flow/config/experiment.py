"""An experiment's settings as frozen records, which refuse what cannot work."""

import dataclasses
import difflib
import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Self

from fixedpoint_flow import configs, presets
from fixedpoint_flow.config.stage import SECTIONS, AuxiliarySettings, Stage
from fixedpoint_flow.data import documents, splits
from fixedpoint_flow.data.generated import Generator
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.methods import registry, two_steps
from fixedpoint_flow.presets.shared import merged
from fixedpoint_flow.runs import own_source
from fixedpoint_flow.runs.code import Offered
from fixedpoint_flow.scores import sol
from fixedpoint_flow.scores.scoring import PROTOCOLS
from fixedpoint_flow.spaces import base as spaces
from fixedpoint_flow.support import files, kinds, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Count, Json, OneOf, Range, Seed, Updates, Whole
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks.base import ScoreFunction, Task

_OF_THE_JUDGE = ("judge", "protocol", "mauve", "sol_slices")
_NO_JUDGE = "pairs are scored against their targets, with no judge"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    """The section `data`: the text, and how it becomes rows."""

    source: str | Generator
    column: str
    target_column: str = ""
    target_source: str = ""
    validation: str | Generator = ""
    validation_target: str = ""
    test: str | Generator = ""
    test_target: str = ""
    unit: Annotated[str, OneOf(tuple(documents.UNITS))]
    separator: str = ""
    tokenizer: str
    end_token: str = ""
    length: Annotated[int, Range(4, options.MOST)]
    drop_long: bool = False
    packing: Annotated[str, OneOf(tuple(kinds.of(Task)))]
    blanks: str = tasks.BLANKS
    split: Annotated[str, OneOf((splits.AUTO, splits.BY_HASH, splits.AT_END))] = splits.AUTO

    def __post_init__(self) -> None:
        for key in ("source", splits.VALIDATION, splits.TEST):
            if not (isinstance(value := getattr(self, key), str) or callable(value)):
                raise UserError(f"data.{key} must be a name, or a function that yields examples")
        for part in (splits.VALIDATION, splits.TEST):
            if getattr(self, f"{part}_target") and not (
                part in self.files and isinstance(getattr(self, part), str)
            ):
                raise UserError(f"data.{part}_target needs the file of its sources, as data.{part}")

    @functools.cached_property
    def task(self) -> Task:
        """The task that `packing` names."""
        return tasks.resolve(self.packing, vars(self))

    @property
    def reading(self) -> documents.Reading:
        """The settings that decide how the source becomes tokens."""
        names = options.of(documents.Reading).keys() & options.of(Data).keys()
        own = {name: getattr(self, name) for name in names}
        return documents.Reading(**own, strips=self.task.has_examples)

    @property
    def files(self) -> dict[str, str | Generator]:
        """The user's own held-out text, under "validation" and "test"."""
        named = {splits.VALIDATION: self.validation, splits.TEST: self.test}
        return {part: name for part, name in named.items() if name}

    def reading_of(self, part: str, tokenizer: str | Tokenizer) -> documents.Reading:
        """Says how one of `files` is read: as the source is, but with its own file of targets.

        Args:
          part: "validation" or "test".
          tokenizer: the tokenizer of the training text.

        Returns:
          The settings.
        """
        targets = getattr(self, f"{part}_target")
        return dataclasses.replace(
            self.reading, target_source=targets, tokenizer=tokenizer, is_held_out=True
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Watching:
    """The section `compute.watch`, which monitors a run while it trains.

    Attributes:
      times: how many times the validation loss is measured in a stage; 0 for never.
      samples: how many samples are logged each time.
      scored: how many samples the judge scores each time.
      wandb: the Weights & Biases project to log to; empty for none.
    """

    times: Whole = 0
    samples: Annotated[int, Range(0, 64)] = 0
    scored: Annotated[int, Range(0, 4096)] = 0
    wandb: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    """The section `compute`: how the machine does the work. None of it changes a result."""

    accumulate: Count
    fsdp: bool
    remat: bool
    cpu_devices: Annotated[int, Range(0, 256)]
    fast_compile: bool
    log_every: Updates
    checkpoint_every: Updates
    max_skipped: Updates
    watch: Watching


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scoring:
    """The section `eval`: how samples are drawn and scored.

    Attributes:
      held_out: the part of the text that samples are compared with.
      sol_slices: SOL's numbers of directions and of projections.
      match_entropy: whether to also find the gPPL at the data's entropy.
      scores: the user's own scores.
      rank_by: the score that decides a comparison; by default the user's first, or the task's.
      language: the language of the targets, which chooses BLEU's tokenizer.
      use_judge: whether a judge scores the samples; None leaves that to `uses_judge`.
    """

    judge: str
    protocol: Annotated[str, OneOf(PROTOCOLS)]
    num_samples: options.Samples
    seed: Seed
    match_entropy: bool
    mauve: bool
    held_out: Annotated[str, OneOf((splits.VALIDATION, splits.TEST))] = splits.VALIDATION
    sol_slices: tuple[Count, ...] = sol.QUICK_SLICES
    scores: ScoreFunction | None = None
    rank_by: str = ""
    language: str = ""
    use_judge: bool | None = None

    def uses_judge(self, task: Task) -> bool:
        """Tells whether a judge scores the samples of a task.

        Args:
          task: the task.

        Returns:
          `use_judge` if it is set. Otherwise True only for free text that has no `scores`.

        Raises:
          UserError: if a judge is asked to score targets.
        """
        if self.use_judge and task.has_targets:
            raise UserError(_NO_JUDGE)
        if self.use_judge is None:
            return not (task.has_examples or self.scores)
        return self.use_judge

    def unused_by(self, task: Task) -> dict[str, str]:
        """Lists the keys of this section that are not read on a task.

        Args:
          task: the task.

        Returns:
          The reason for each.
        """
        found = {} if task.reads_language else {"language": "only the BLEU of pairs reads it"}
        if self.uses_judge(task):
            return found | ({} if self.scores else {"rank_by": "SOL ranks these samples"})
        reason = "this task has no judge, unless eval.use_judge is True or --judge names one"
        unused = (*_OF_THE_JUDGE, *["match_entropy"] * self.match_entropy)
        return found | dict.fromkeys(unused, _NO_JUDGE if task.has_targets else reason)

    def __post_init__(self) -> None:
        if not (self.scores is None or callable(self.scores)):
            raise UserError("eval.scores must be a function of (prompts, samples, references)")
        if len(self.sol_slices) != 2 or max(self.sol_slices) > sol.MOST_SLICES:
            raise UserError(
                f"eval.sol_slices must be two counts up to {sol.MOST_SLICES}, such as (256, 32)"
            )


_RECORDS = {"data": Data, "compute": Compute, "eval": Scoring}


def _after_choices(name: str, section: Json, flagged: Sequence[str]) -> Json:
    """Returns the section, with each flagged sampler option holding in two-step sampling too."""
    if section["kind"] not in presets.RECIPES:
        return section
    prefix, paper = f"{name}.sample.", presets.RECIPES[section["kind"]]("paper")["sample"]
    keys = [key.removeprefix(prefix) for key in flagged if key.startswith(prefix)]
    return section | {"sample": two_steps.after_choices(section.get("sample", {}), paper, keys)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """The checked settings of a whole config.

    Attributes:
      order: the key `stages`: the names of the stages to train, each after its parent.
      stages: every section that is a stage, by its name.
      study: the section `study`, or None.
      given: the config as it came.
      origin: the fields of a manifest that say how the job was started.
      is_ours: the config came from one of our experiment files, so only flags are a user's choice.
      source: the user's files behind any code in the config, as they were when it was read.
    """

    seed: Seed
    precision: Annotated[str, OneOf(("auto", "float32", "bfloat16"))]
    data: Data
    compute: Compute
    eval: Scoring
    order: Sequence[str]
    stages: Mapping[str, Stage]
    study: Json | None = None
    given: Json
    origin: Json
    is_ours: bool
    source: own_source.OwnSource

    @classmethod
    def parse(cls, given: Json, origin: Json | None = None, config: str = "") -> Self:
        """Checks a config and turns it into records.

        Args:
          given: the config, as nested dicts.
          origin: the fields of a manifest that say how the job was started.
          config: the name of the file that `given` came from; empty if there is none.

        Returns:
          The experiment.

        Raises:
          UserError: for the first bad setting, which it names.
        """
        origin = origin or {}
        for _, value in configs.flatten(given):
            if isinstance(value, str):
                files.require_local(value)
        sections = {k: v for k, v in given.items() if isinstance(v, dict) and "kind" in v}
        if given["stages"] or "study" not in given:
            known = tuple[Annotated[str, OneOf(tuple(sections))], ...]  # type: ignore[valid-type]
            options.check("stages", given["stages"], known)
        compute = given.get("compute", {})
        watch = options.record(Watching, compute.get("watch", {}), "compute.watch.")
        nested = given | {"compute": compute | {"watch": watch}}
        records: Json = {
            name: options.record(record, nested.get(name, {}), f"{name}.")
            for name, record in _RECORDS.items()
        }
        stages = {
            name: Stage.parse(
                name,
                _after_choices(name, section, origin.get("overridden", ())),
                records["data"].length,
            )
            for name, section in sections.items()
        }
        parts = dict(records, order=tuple(given["stages"]), stages=stages, given=given)
        parts |= dict(origin=origin, source=own_source.collect(given, config))
        parts["is_ours"] = bool(config) and configs.is_ours(config)
        return options.record(cls, given | parts)

    def __post_init__(self) -> None:
        if not self.eval.uses_judge(self.data.task) and (self.study or self.compute.watch.scored):
            asker = "a study" if self.study else "compute.watch.scored"
            raise UserError(f"{asker} needs a judge, and this task has none; see eval.use_judge")
        if self.study and self.eval.scores:
            raise UserError("a study does not read eval.scores; use --mode=compare on its runs")
        for place, name in enumerate(self.order):
            stage = self.stages[name]
            if stage.parent and stage.parent not in self.order[:place]:
                raise UserError(
                    f"{name}.parent cannot be {stage.parent!r}: a student's parent is an earlier "
                    f"stage, and {' and '.join(self.order[:place]) or 'nothing'} comes before it"
                )
            if stage.method.parents_teacher and not (stage.parent and self.teacher_of(stage)):
                raise UserError(f"{name}.parent must be a student, whose teacher it learns from")
            if stage.prompts:
                self.data.task.check_masks(f"{name}.prompts.masks", stage.prompts.masks)
            if stage.batch_size % (at_once := stage.group_size * self.compute.accumulate):
                raise UserError(
                    f"{name}.batch_size must be a multiple of {at_once}, which is "
                    f"{name}.group_size times compute.accumulate"
                )

    def lineage(self, name: str = "") -> list[str]:
        """Lists the stages that lead to a stage.

        Args:
          name: the name of the stage. The default is the last in `order`.

        Returns:
          Their names, parents first and `name` last. A stage given as `run` needs no earlier stage.
        """
        stage = self.stages[name or self.order[-1]]
        needs = () if stage.run else filter(None, (self.teacher_of(stage), stage.parent))
        return [*dict.fromkeys(link for need in needs for link in self.lineage(need)), stage.name]

    def teacher_of(self, stage: Stage) -> str:
        """Finds the stage whose frozen parameters a stage's losses get.

        Args:
          stage: the stage's settings.

        Returns:
          The name of its parent, or of its parent's parent if the method asks for that; empty
          without a parent.
        """
        return self.stages[stage.parent].parent if stage.method.parents_teacher else stage.parent

    @property
    def goals(self) -> list[str]:
        """The names of the stages that are no other stage's parent."""
        return [
            name for name in self.order if all(self.stages[n].parent != name for n in self.order)
        ]

    @property
    def needed(self) -> list[str]:
        """The stages that lead to any goal, in order."""
        needed = {name for goal in self.goals for name in self.lineage(goal)}
        return [name for name in self.order if name in needed]

    def variant(self, **changes: object) -> Self:
        """Changes some settings.

        Args:
          **changes: new values by top-level key. A dict is merged into the section of that name.

        Returns:
          A new experiment, which is checked again.
        """
        changed = self.parse(merged(self.given, changes), self.origin)
        return dataclasses.replace(changed, source=self.source, is_ours=self.is_ours)

    @functools.cached_property
    def code(self) -> Offered:
        """The user's code in the settings, which a stored run may need."""
        return Offered(self.given)

    @property
    def flagged(self) -> Sequence[str]:
        """The dotted keys that the job's flags have set."""
        return list(self.origin.get("overridden", ()))

    def has_own_code(self, name: str) -> bool:
        """Tells whether a user's code has a part in training a stage.

        Args:
          name: the name of the stage.

        Returns:
          True if the stage, or one that leads to it, has a user's family, loss or method.
        """
        return any(
            stage.family or callable(stage.objective) or not registry.is_ours(stage.method)
            for stage in map(self.stages.__getitem__, self.lineage(name))
        )

    def refuse_unknown_keys(self) -> None:
        """Raises a `UserError` for a key that nothing reads, and warns of a stage that is unused.

        A file can add any key to a config, and a misspelt one would do nothing.
        """
        top = ["seed", "precision", "stages", "study", *_RECORDS, *self.stages]
        refuse_unknown("", self.given, top)
        for name, record in _RECORDS.items():
            refuse_unknown(f"{name}.", self.given[name], options.of(record))
        watch = self.given["compute"].get("watch", {})
        refuse_unknown("compute.watch.", watch, options.of(Watching))
        for name, stage in self.stages.items():
            refuse_unknown(f"{name}.", stage.given, [*options.of(Stage), *stage.auxiliaries])
            refuse_unknown(f"{name}.sample.", stage.sample, stage.sample_keys)
            refuse_unknown(f"{name}.latents.", stage.given.get("latents", {}), spaces.keys())
            sections = SECTIONS | dict.fromkeys(stage.auxiliaries, AuxiliarySettings)
            for key, record in sections.items():
                refuse_unknown(f"{name}.{key}.", stage.given.get(key, {}), options.of(record))
            if name not in (*self.order, *(self.study or {}).get("models", ())):
                _log.warning("warning: %s is not in stages, so it is not trained", name)


def refuse_unknown(prefix: str, section: Json, known: Collection[str]) -> None:
    """Checks that a section has only known keys.

    Args:
      prefix: the section's dotted key with its final dot, for the message.
      section: the settings to check.
      known: the keys that are allowed.

    Raises:
      UserError: for the first unknown key.
    """
    for key in (key for key in section if key not in known):
        near = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(key, known, 1))
        raise UserError(f"nothing reads the setting {prefix}{key}{near}")
