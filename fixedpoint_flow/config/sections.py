"""The schema of the sections that all stages share: `data`, `compute` and `eval`."""

import dataclasses
import functools
from typing import Annotated

from fixedpoint_flow.data import documents, splits
from fixedpoint_flow.data.generated import Generator
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.scores import sol
from fixedpoint_flow.scores.scoring import PROTOCOLS
from fixedpoint_flow.support import kinds, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Count, OneOf, Range, Seed, Updates, Whole
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks.base import ScoreFunction, Task

_OF_THE_JUDGE = ("judge", "protocol", "mauve", "sol_slices")
_NO_JUDGE = "pairs are scored against their targets, with no judge"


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
                raise UserError(
                    f"data.{key} must be a name, or a function that you have not called"
                )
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
        return documents.Reading(**own, **self.task.reading_options())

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
      timed: on a task without a judge, how many texts are also written one at a time, and timed.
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
    timed: options.Whole = 0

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
            found["timed"] = "only a task without a judge is timed"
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
