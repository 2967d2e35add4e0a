"""The records that make a method, and the functions that its author writes."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from fixedpoint_flow.core.sampling import Sample
from fixedpoint_flow.core.types import Array, Cond, Tree
from fixedpoint_flow.models.base import Family, Model
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, Option

CLOCKS = ("progress", "round_index")
_TAKEN = ("run", "config", "mode", "seed", "output", "num_samples", "batch_size", "length", "key")
_OF_PROMPTS = ("prompt", "prompts", "suffix", "prompt_guidance")


class LossFunction(Protocol):
    """A scalar and a dict of scalar metrics, for one group of rows.

    The models have their weights bound, and `teacher` is None for a stage without a parent. The
    options are the stage's `loss`. A loss that names them also gets each auxiliary network,
    `progress` (the share of the steps done) and `round_index`.
    """

    def __call__(
        self, key: Array, student: Tree, teacher: Tree, batch: Batch, /, *_: Tree, **options: Tree
    ) -> Loss: ...


class SampleFunction(Protocol):
    """One text: a `Sample` of latents `[1, length, d]`, or of ids `[1, length]` for a TokenModel.

    `cond` holds the head's controls and any prompt. The options are the stage's `sample`,
    `num_steps` among them. A float arrives as an array, so that a new value needs no compiling.
    """

    def __call__(
        self, key: Array, model: Tree, length: int, cond: Cond, /, *_: Tree, **options: Tree
    ) -> Sample: ...


@dataclasses.dataclass(frozen=True)
class Sampler:
    """A way to write text.

    Attributes:
      sample: its keywords become config keys, flags and arguments of `generate`.
      one_time: it follows a flow, so its models are no flow maps.
      diversity: the option, a positive float, that raises the text's entropy as it grows. A
        model's own rarity or temperature comes before it. With none of them, there is no gPPL at
        the data's entropy.
      by_token: it takes one step for each token, so `num_steps` is always the length.
      masks: the prompts, "prefix" or "gap", that it follows with no training for them.
    """

    sample: SampleFunction
    one_time: bool = False
    diversity: str = ""
    by_token: bool = False
    masks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if "num_steps" not in self.options:
            raise UserError("a sampler is sample(key, model, length, cond, *, num_steps, ...)")
        if taken := [name for name in self.options if name in _TAKEN + _OF_PROMPTS]:
            raise UserError(f"a sampler's option cannot be named {taken[0]}, which is a flag")
        floats = [name for name, o in self.options.items() if isinstance(o.default, float)]
        if self.diversity and self.diversity not in floats:
            raise UserError(f"diversity must name an option with a float default: {floats}")

    @property
    def options(self) -> dict[str, Option]:
        """The keywords of `sample`."""
        found = options.of(self.sample, skip=4)
        counted = {"annotation": options.Count}
        return {k: o._replace(**counted) if k == "num_steps" else o for k, o in found.items()}


@dataclasses.dataclass(frozen=True)
class Auxiliary:
    """A further network that a method trains, such as a critic. Only the student samples.

    Attributes:
      name: the keyword under which losses get it, and its section in the stage's settings.
      loss: differentiated in this network alone, with an optimiser of its own.
      family: its network. By default it starts as a copy of the student.
    """

    name: str
    loss: LossFunction
    family: Family | None = None


class Likelihood(NamedTuple):
    """`surprise(key, model, batch)` is the mean negative log-likelihood of a token.

    With `is_bound` it is a random number, whose expectation is at least that.
    """

    surprise: Callable[[Array, Tree, Batch], Array]
    is_bound: bool = False


class Terms(NamedTuple):
    """Metrics of a loss whose gradients are taken apart. `combine` gets one for each, in order."""

    names: tuple[str, ...]
    combine: Callable[..., Tree]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Method:
    """How a kind of run is trained and sampled.

    Attributes:
      kind: its name in manifests.
      loss: what the student is trained on.
      sampler: how it writes.
      family: its network. By default a student has its teacher's, and any other stage ELF.
      auxiliaries: further networks, each updated before the student in every step.
      alternatives: other losses that a stage's `objective` can name.
      adapt: adds inputs to the model that a student starts as. None is a teacher it cannot use.
      passes: network passes a row, given the loss's name and options. A backward one counts two.
      listed_passes: the same for a posterior head or a shortlist, given the loss's options: those
        that read the whole vocabulary, and those that need only the shortlist.
      teacher_samplers: further ways to sample its teacher, by name, to score beside it.
      recipe: the kind of ours whose presets it starts from. By default it gets plain ones.
      options_of: the pure loss whose keywords a loss with `**options` takes.
      parents_teacher: its losses get its parent's teacher, and the parent gives only its start.
      parents: the kinds of ours that it can be distilled from. By default, any whose model suits.
      terms: how the update's gradient is made from those of the loss's terms, if not as their sum.
      likelihood: gives its runs a held-out perplexity.
      pins: its losses pass a batch's prompt on in `cond`, so it can be trained with prompts.
      fewest_rows: the smallest group that its loss can split.
      unused_options: the options that its loss does not read, each with the reason. It is given
        the loss's name, its options, and the teacher or else the model itself.
    """

    kind: str
    loss: LossFunction
    sampler: Sampler
    family: Family | None = None
    auxiliaries: tuple[Auxiliary, ...] = ()
    alternatives: tuple[LossFunction, ...] = ()
    adapt: Callable[[Model], Model | None] | None = None
    passes: Callable[[str, Json], float] | None = None
    listed_passes: Callable[[Json], tuple[float, float]] | None = None
    teacher_samplers: Mapping[str, Json] = dataclasses.field(default_factory=dict)
    recipe: str = ""
    options_of: Callable[..., Loss] | None = None
    parents_teacher: bool = False
    parents: tuple[str, ...] = ()
    terms: Terms | None = None
    likelihood: Likelihood | None = None
    fewest_rows: int = 3
    pins: bool = False
    unused_options: Callable[[str, Json, Model], Mapping[str, str]] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w+", self.kind):
            raise UserError(f"a Method's kind is letters, digits and _, not {self.kind!r}")
        if not isinstance(self.sampler, Sampler):
            raise UserError(f"the sampler of {self.kind} must be a Sampler: fpf.Sampler(function)")

    @property
    def losses(self) -> dict[str, LossFunction]:
        """By the names that `objective` takes, the default first."""
        return {getattr(f, "__name__", "loss"): f for f in (self.loss, *self.alternatives)}

    def loss_options(self, loss: LossFunction) -> dict[str, Option]:
        """Lists the keys that a stage's `loss` can hold.

        Args:
          loss: one of the method's losses, or a loss in their place.

        Returns:
          The function's keywords that come from the settings. If it has `**options`, also those
          of the loss that it would pass them on to.
        """
        known = options.of(loss, skip=4)
        if options.takes_any(loss) and self.options_of:
            keywords = inspect.getfullargspec(self.options_of).kwonlyargs
            known = {name: options.of(self.options_of)[name] for name in keywords} | known
        elif options.takes_any(loss):
            known = options.of(self.loss, skip=4) | known
        supplied = (*CLOCKS, *(auxiliary.name for auxiliary in self.auxiliaries))
        return {name: option for name, option in known.items() if name not in supplied}
