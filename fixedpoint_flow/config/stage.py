"""The schema of one stage's settings. docs/configuration.md explains the keys."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Self

from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.core.schedule import Flow
from fixedpoint_flow.heads import base as heads
from fixedpoint_flow.methods import registry, two_steps
from fixedpoint_flow.methods.base import SELECTION, LossFunction, Method, Sampler
from fixedpoint_flow.models.base import Family
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.spaces import base as spaces
from fixedpoint_flow.spaces.base import Space
from fixedpoint_flow.support import kinds, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import (
    Count,
    Decay,
    Json,
    NonNegative,
    OneOf,
    Option,
    Positive,
    Range,
    Seed,
    Share,
    Updates,
    Whole,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompts:
    """The section `prompts`. `Prompter` explains the fields, and the task names the masks."""

    masks: tuple[str, ...]
    share: Share = 0.5
    drop: Decay = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpochLimit:
    """A preset's limit on passes over the data. It holds while the stage has `if_steps` steps."""

    epochs: Positive
    if_steps: Updates


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuxiliarySettings:
    """The section of an auxiliary network, such as a critic.

    Attributes:
      muon_rate: the peak learning rate of its matrices.
      adam_rate: the peak learning rate of its other parameters.
      updates: the number of its updates before each of the student's.
      head_start: the number of first steps in which the student waits.
      loss: the options of its loss.
      network: the fields in which its network differs from the student's.
    """

    muon_rate: Positive
    adam_rate: Positive
    updates: Count
    head_start: Whole
    loss: Json
    network: Json


SECTIONS: dict[str, type] = dict(flow=Flow, prompts=Prompts, epoch_limit=EpochLimit)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """One stage's checked settings.

    A key that is added later needs a default here that changes nothing. Stored runs then have that
    value, and are still found.

    Attributes:
      name: the stage's name in its experiment.
      method: the method that `kind` names, or the user's own.
      sampler: a sampler in place of the method's.
      latents: the latent space of a stage without a parent.
      full_vocabulary: None for a student, which has its teacher's vocabulary.
      auxiliaries: the settings of each auxiliary network, by its name.
      given: the section as it came, which is what a manifest stores.
    """

    name: str
    kind: str
    method: Method
    family: Family | None = None
    sampler: Sampler | None = None
    parent: str
    objective: str | LossFunction
    run: str
    init: str
    seed: Seed | None
    steps: Updates
    epochs: Positive | None = None
    epoch_limit: EpochLimit | None = None
    rounds: Count = 1
    batch_size: Count
    group_size: int
    reuse: Count = 1
    muon_rate: Positive
    adam_rate: Positive
    optimizer: Annotated[str, OneOf(("muon", "adam"))] = "muon"
    adam_b2: Decay = 0.95
    warmup_share: Share
    decay_share: Share
    clip_norm: Positive
    ema: Decay
    ema_warmup: bool = False
    decoder_share: Annotated[float, Range(0, 0.5)]
    decoder_noise: NonNegative
    loss: Json
    sample: Json
    eval_steps: tuple[Count, ...]
    full_vocabulary: bool | None = None
    network: Json = dataclasses.field(default_factory=dict)
    latents: Space | None = None
    flow: Flow = Flow()
    prompts: Prompts | None = None
    prompt_guidance: NonNegative = 1.0
    auxiliaries: Mapping[str, AuxiliarySettings]
    given: Json

    @classmethod
    def parse(cls, name: str, given: Json, length: int = 1) -> Self:
        """Checks a stage's section, and resolves its method and its latent space.

        Args:
          name: the stage's name.
          given: its section of the config.
          length: the length of a row, which is the step count of a left-to-right sampler.

        Returns:
          The stage.

        Raises:
          UserError: for the first bad setting, which it names.
        """
        as_json(given, name)
        method = given.get("method") or registry.find(given["kind"], f"{name}.kind")
        parts: Json = {
            key: options.record(record, given[key], f"{name}.{key}.")
            for key, record in SECTIONS.items()
            if key in given
        }
        parts["auxiliaries"] = {
            a.name: options.record(AuxiliarySettings, given.get(a.name, {}), f"{name}.{a.name}.")
            for a in method.auxiliaries
        }
        if "latents" in given:
            chosen = OneOf(tuple(k for k, space in kinds.of(Space).items() if space.is_chosen))
            options.check(
                f"{name}.latents.kind", given["latents"].get("kind"), Annotated[str, chosen]
            )
            parts["latents"] = spaces.resolve(given["latents"], f"{name}.latents")
        if not isinstance(sampler := given.get("sampler") or method.sampler, Sampler):
            raise UserError(f"{name}.sampler must be a Sampler: fpf.Sampler(function)")
        if sampler.by_token:
            parts |= dict(sample=given["sample"] | {"num_steps": length}, eval_steps=(length,))
        return options.record(
            cls, dict(given, name=name, method=method, given=given, **parts), f"{name}."
        )

    def __post_init__(self) -> None:
        self._require(self.kind == self.method.kind, f"kind must be {self.method.kind}")
        rows = Annotated[int, Range(self.method.fewest_rows)]
        options.check(f"{self.name}.group_size", self.group_size, rows)
        self._require(
            self.group_size % self.reuse == 0, f"reuse must divide {self.name}.group_size"
        )
        self._require(self.steps % self.rounds == 0, f"rounds must divide {self.name}.steps")
        self._require(
            self.parent or self.rounds == 1, "rounds must be 1 in a stage that has no parent"
        )
        if self.prompts:
            self._require(self.method.pins, f"prompts cannot be set: {self.kind} does not pin them")
            self._require(
                not (self.parent and self.prompts.drop), "prompts.drop can be set only on a teacher"
            )
        if self.parent:
            is_student = self.full_vocabulary is None
            self._require(is_student, f"parent cannot be {self.parent!r}: a {self.kind} has none")
        else:
            self._require(self.full_vocabulary is not None, "parent must name an earlier stage")
            self._require(self.latents or self.root_family.model.own_space, "latents is missing")
            low, high = self.flow.guidance
            self._require(low <= high, "flow.guidance_min must not exceed guidance_max")
        self._check_loss("loss", self.loss_function, self.loss)
        for auxiliary in self.method.auxiliaries:
            settings = self.auxiliaries[auxiliary.name]
            self._check_loss(f"{auxiliary.name}.loss", auxiliary.loss, settings.loss)
            self._require(
                settings.head_start < self.steps, f"{auxiliary.name}.head_start must be below steps"
            )
        set_here = {name: value for name, value in self.sample.items() if value is not None}
        options.check_all(f"{self.name}.sample.", set_here, self.sample_keys)

    def _require(self, condition: object, message: str) -> None:
        if not condition:
            raise UserError(f"{self.name}.{message}")

    def _check_loss(self, section: str, loss: LossFunction, given: Json) -> None:
        known = self.method.loss_options(loss)
        takes_all = options.takes_any(loss) and bool(registry.users([loss]))
        for name in given:
            if not takes_all and name not in options.of(loss) | known:
                takes = ", ".join(known) or "none"
                raise UserError(
                    f"{self.name}.{section}.{name} is no option of its loss, which takes {takes}"
                )
        options.check_all(
            f"{self.name}.{section}.", given, dict.fromkeys(given, Option(object)) | known
        )

    @property
    def loss_function(self) -> LossFunction:
        """The function that `objective` is or names."""
        if callable(self.objective):
            return self.objective
        losses = self.method.losses
        self._require(self.objective in losses, f"objective must be {' or '.join(losses)}")
        return losses[self.objective]

    @property
    def loss_defaults(self) -> Json:
        """The default of each option of the loss."""
        return options.defaults(self.method.loss_options(self.loss_function))

    @property
    def sample_keys(self) -> dict[str, Option]:
        """The keys that `sample` may hold."""
        known = heads.all_controls() | SELECTION | self.method.sampler.options
        return two_steps.keys_for(known | (self.sampler.options if self.sampler else {}))

    @property
    def root_family(self) -> Family:
        """The family of a stage without a parent."""
        return self.family or self.method.family or ELF

    @property
    def groups(self) -> int:
        """The number of groups in a batch: `batch_size // group_size`."""
        return self.batch_size // self.group_size

    @property
    def head_start(self) -> int:
        """The number of first steps in which only the auxiliary networks learn."""
        return max((settings.head_start for settings in self.auxiliaries.values()), default=0)
