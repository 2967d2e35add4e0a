"""The records that make a method, and the functions that its author writes."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple, Protocol

from fixedpoint_flow.core.sampling import Sample
from fixedpoint_flow.core.types import Array, Cond, Tree
from fixedpoint_flow.models.base import Family, Model
from fixedpoint_flow.objectives.rows import Batch, Loss
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Count, Json, OneOf, Option

CLOCKS = ("progress", "round_index")
BY_SCORE = "score"
SELECTION = {
    "best_of": Option(Count | None, None),
    "choose_by": Option(Annotated[str, OneOf(("confidence", BY_SCORE))] | None, None),
}
"""The options that every sampler takes, by which it keeps the best of several samples."""

_TAKEN = ("run", "config", "mode", "seed", "output", "num_samples", "batch_size", "length", "key")
_OF_PROMPTS = ("prompt", "prompts", "suffix", "prompt_guidance")


class LossFunction(Protocol):
    """A function that returns a scalar loss and a dict of scalar metrics, for one group of rows.

    The models have their parameters bound, and `teacher` is None for a stage without a parent. The
    options are the stage's `loss`. A loss also gets, if it has keywords of their names, each
    auxiliary network, `progress` (the share of the training steps done) and `round_index`.
    """

    def __call__(
        self, key: Array, student: Tree, teacher: Tree, batch: Batch, /, *_: Tree, **options: Tree
    ) -> Loss: ...


class SampleFunction(Protocol):
    """A function that samples one text.

    It returns a `Sample` of latents `[1, length, d]`, or of ids `[1, length]` for a `TokenModel`.
    `cond` holds the head's controls and any prompt. The options are the stage's `sample`,
    `num_steps` among them. A float other than zero arrives as an array, so that a new value needs
    no recompiling.
    """

    def __call__(
        self, key: Array, model: Tree, length: int, cond: Cond, /, *_: Tree, **options: Tree
    ) -> Sample: ...


@dataclasses.dataclass(frozen=True)
class Sampler:
    """A sampling function, with what the library must know about it.

    Attributes:
      sample: the function. Its keywords become config keys, flags and arguments of `generate`.
      one_time: whether it follows a flow, in which case its models are not flow maps.
      diversity: the option, a positive float, that raises the text's entropy as it grows.
        A comparison tunes it first. It also serves to find the gPPL at the data's entropy, unless
        the head has a rarity or a temperature.
      by_token: whether it takes one step for each token, so `num_steps` is always the length.
        Where a text ends before its row does, `cond["end"]` holds the id at which it may stop.
      masks: the prompts, "prefix" or "gap", that it follows with no training for them.
      confidence: `confidence(key, model, batch, cond)` rates finished texts in one pass, for
        `best_of`. A model of latents needs none: it is rated by how well it denoises them.
      reads_probabilities: whether it needs a head that predicts tokens in every pass.
    """

    sample: SampleFunction
    one_time: bool = False
    diversity: str = ""
    by_token: bool = False
    masks: tuple[str, ...] = ()
    confidence: Callable[[Array, Tree, Batch, Cond], Array] | None = None
    reads_probabilities: bool = False

    def __post_init__(self) -> None:
        if "num_steps" not in self.options:
            raise UserError(
                "a sampler must have the form sample(key, model, length, cond, *, num_steps, ...)"
            )
        if taken := [name for name in self.options if name in (*_TAKEN, *_OF_PROMPTS, *SELECTION)]:
            raise UserError(f"a sampler's option cannot be named {taken[0]}, a reserved flag")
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
      loss: its loss, differentiated with respect to its parameters alone, by its own optimiser.
      family: the family of its network. By default it starts as a copy of the student.
    """

    name: str
    loss: LossFunction
    family: Family | None = None


class Likelihood(NamedTuple):
    """A method's way to measure the likelihood of real text.

    Attributes:
      surprise: `surprise(key, model, batch)` is the mean negative log-likelihood of a token.
      is_bound: whether `surprise` is instead a random estimate of an upper bound on that value.
    """

    surprise: Callable[[Array, Tree, Batch], Array]
    is_bound: bool = False


class Terms(NamedTuple):
    """The terms of a loss whose gradients are computed separately and then combined.

    Attributes:
      names: the metrics of the loss that hold the terms.
      combine: takes the gradient of each term, in order, and returns the gradient of the update.
    """

    names: tuple[str, ...]
    combine: Callable[..., Tree]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Method:
    """The definition of how one kind of run is trained and sampled.

    Attributes:
      kind: the method's name in manifests.
      loss: the loss that the student is trained on.
      sampler: the sampler of its runs.
      family: the family of its network. By default a student has its teacher's, and any other stage
        has ELF.
      auxiliaries: further networks, each updated before the student in every training step.
      alternatives: other losses that a stage's `objective` can name.
      adapt: adds inputs to the model that a student starts as. It returns None for a teacher that
        the method cannot use.
      passes: counts the network passes for each row, given the loss's name and options. A backward
        pass counts as two.
      listed_passes: counts the passes of a posterior head or a network with a shortlist, given the
        loss's options. It returns the passes that read the whole vocabulary, and the passes that
        need only the shortlist.
      teacher_samplers: further sampler settings for its teacher, by name, to score beside the run.
      recipe: the kind of the built-in method whose presets it starts from. By default it gets
        generic presets.
      options_of: the pure loss whose keywords a loss with `**options` takes.
      parents_teacher: whether its losses get the parent's teacher as their teacher. The parent then
        gives only the initial parameters.
      parents: the built-in kinds that it can be distilled from. By default, any whose model suits.
      terms: how the gradients of the loss's terms are combined, if not as their sum.
      likelihood: gives its runs a held-out perplexity.
      fewest_rows: the smallest group that its loss can split.
      pins: whether its losses pass a batch's prompt on in `cond`, so that it can be trained with
        prompts.
      unused_options: returns the options that its loss does not read, each with the reason. It is
        given the loss's name, its options, and the teacher or else the model itself.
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
        """The losses by the names that `objective` takes, the default first."""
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
