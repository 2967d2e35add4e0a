"""One stage's settings, checked against its method's own options."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Self

from fixedpoint_flow.config.identity import as_json
from fixedpoint_flow.data import latents
from fixedpoint_flow.methods import registry
from fixedpoint_flow.methods.base import (
    CONTROLS,
    FREQUENCY_PENALTY,
    PROMPT_GUIDANCE,
    TWO_STEPS,
    LossFunction,
    Method,
)
from fixedpoint_flow.models.base import Flow
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.models.family import Family
from fixedpoint_flow.support import options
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
from fixedpoint_flow.tasks.prompts import Prompts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Latents:
    """The space that a teacher's flow lives in."""

    kind: Annotated[str, OneOf(latents.KINDS)]
    encoder: str = ""
    dim: Count
    mean: float | None = None
    std: Positive | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpochLimit:
    """A preset's limit on passes over the data. It holds while the stage has `if_steps` steps."""

    epochs: Positive
    if_steps: Updates


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuxiliarySettings:
    """`updates` are made in each step, and in the first `head_start` steps the student waits."""

    muon_rate: Positive
    adam_rate: Positive
    updates: Count
    head_start: Whole
    loss: Json
    network: Json


SECTIONS: dict[str, type] = dict(
    latents=Latents, flow=Flow, prompts=Prompts, epoch_limit=EpochLimit
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """docs/configuration.md explains the keys. `given` is the section as it came."""

    name: str
    kind: str
    method: Method
    family: Family | None = None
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
    reuse: Count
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
    full_vocabulary: bool = False
    network: Json = dataclasses.field(default_factory=dict)
    latents: Latents | None = None
    flow: Flow = Flow()
    prompts: Prompts | None = None
    prompt_guidance: NonNegative = 1.0
    auxiliaries: Mapping[str, AuxiliarySettings]
    given: Json

    @classmethod
    def parse(cls, name: str, given: Json, length: int = 1) -> Self:
        """Raises a `UserError` that names the first bad setting. `length` is that of a row."""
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
        if method.sampler.by_token:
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
        self._require(self.parent or self.rounds == 1, "rounds renew a teacher, so need a parent")
        if self.prompts:
            self._require(self.method.pins, f"prompts cannot be set: {self.kind} is no flow method")
            self._require(not (self.parent and self.prompts.drop), "prompts.drop is a teacher's")
        if self.parent:
            is_root = "full_vocabulary" in self.given
            self._require(not is_root, f"parent cannot be {self.parent!r}: a {self.kind} has none")
        else:
            self._require("full_vocabulary" in self.given, "parent must name an earlier stage")
            self._check_latents()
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

    def _check_latents(self) -> None:
        low, high = self.flow.guidance
        self._require(low <= high, "flow.guidance_min must not exceed guidance_max")
        self._require(self.latents or self.root_family.model.inner_latents, "latents is missing")
        if self.latents:
            is_pair = (self.latents.mean is None) == (self.latents.std is None)
            self._require(is_pair, "latents.mean and std go together: give both, or neither")

    def _check_loss(self, section: str, loss: LossFunction, given: Json) -> None:
        known = self.method.loss_options(loss)
        if options.takes_any(loss):  # It may pass them on to the method's own loss.
            passed_on = self.method.loss_options(self.method.loss)
            known = {name: passed_on.get(name, Option(object)) for name in given} | known
        for name in given:
            if name not in options.of(loss) | known:
                takes = ", ".join(known) or "none"
                raise UserError(
                    f"{self.name}.{section}.{name} is no option of its loss, which takes {takes}"
                )
        options.check_all(f"{self.name}.{section}.", given, known)

    @property
    def loss_function(self) -> LossFunction:
        """The function that `objective` is or names."""
        if callable(self.objective):
            return self.objective
        losses = self.method.losses
        self._require(self.objective in losses, f"objective must be {' or '.join(losses)}")
        return losses[self.objective]

    @property
    def sample_keys(self) -> dict[str, Option]:
        """What `sample` may hold."""
        known = CONTROLS | PROMPT_GUIDANCE | FREQUENCY_PENALTY | self.method.sampler.options
        return known | {name + TWO_STEPS: o._replace(default=None) for name, o in known.items()}

    @property
    def root_family(self) -> Family:
        """The network of a stage without a parent."""
        return self.family or self.method.family or ELF

    @property
    def groups(self) -> int:
        """The number of groups in a batch: `batch_size // group_size`."""
        return self.batch_size // self.group_size

    @property
    def head_start(self) -> int:
        """The number of first steps in which only the auxiliary networks learn."""
        return max((settings.head_start for settings in self.auxiliaries.values()), default=0)
