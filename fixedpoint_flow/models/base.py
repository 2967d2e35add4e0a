"""`Model`, a trunk and a head with their parameters; and `Family`, which builds models."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core import times
from fixedpoint_flow.core.flow import row_times
from fixedpoint_flow.core.pinning import pin
from fixedpoint_flow.core.readout import Readout, argmax
from fixedpoint_flow.core.schedule import Flow
from fixedpoint_flow.core.types import Array, Cond, Denoise, Time, Tree
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.heads import base as heads
from fixedpoint_flow.heads.base import Head
from fixedpoint_flow.objectives.cdeq import FIRST_PHASE
from fixedpoint_flow.spaces.base import Space
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, OneOf

_NOT_STORED = ("parent", "name", "remat", "dtype")
_FROM_THE_TEXT = ("vocab_size", "latent_dim")
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A network and its parameters, as a tree: pass it to `jit`, or `replace(params=...)`.

    This class serves any network `(x, z, s, t, cond) -> estimate` over a table of latents. Times
    are numbers or `[B]`, from noise at 0 to data at 1. `cond` holds the head's controls and any
    prompt, which every call pins.

    Attributes:
      params: the network's parameters.
      table: a latent for each id `[V, d]`, or None where the space has no fixed table.
      network: the Flax module.
      flow: the noise, times and guidance that it was trained with.
      family: the family that built it.
      one_time: whether these parameters were trained with s = t alone. `two_time` then refuses.
      controls: the entries that `with_controls` adds to every `cond`.
      base: the frozen parameters of a pretrained model that the network is built on, or None. A run
        names that model, and does not store it.
      own_space: the name of the space that comes with the network; empty if settings choose one.
      has_latents: False for a model whose state is the tokens themselves.
      has_random_grid: whether `plan_flow` can draw its times at random.
    """

    params: Tree
    table: Tree
    network: nn.Module = dataclasses.field(metadata=_STATIC)
    flow: Flow = dataclasses.field(metadata=_STATIC)
    family: "Family" = dataclasses.field(metadata=_STATIC)
    one_time: bool = dataclasses.field(default=False, metadata=_STATIC)
    controls: tuple[tuple[str, float], ...] = dataclasses.field(default=(), metadata=_STATIC)
    base: Tree = None

    own_space: ClassVar[str] = ""
    has_latents: ClassVar[bool] = True
    has_random_grid: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    def replace(self, **fields: Tree) -> Self:
        """Changes some fields. New `params` reset `one_time`, since they may be a flow map's.

        Args:
          **fields: the new values.

        Returns:
          A new model.
        """
        fresh: Json = {"one_time": False} if "params" in fields else {}
        return dataclasses.replace(self, **fresh | fields)

    @property
    def head(self) -> Head:
        """The output head."""
        return Head()

    @property
    def latent_dim(self) -> int:
        """d, the width of states `[B, L, d]`."""
        return int(self.table.shape[1])

    @property
    def dtype(self) -> np.dtype:
        """The precision that the network computes in."""
        return jnp.dtype(getattr(self.network, "dtype", None) or jnp.float32)

    @property
    def embedding(self) -> Array:
        """The learned embedding of each id, `[V, n]`, in a network that predicts tokens."""
        return cast(Array, self.params["embedding"])

    def base_content(self) -> str | None:
        """Returns a hash of the pretrained model that `base` comes from, if there is one."""
        return None

    def with_base(self, vocabulary: Vocabulary | None) -> Self:
        """Loads the pretrained model that the network is built on, if there is one.

        Args:
          vocabulary: the run's vocabulary. With None, `base` has only shapes and nothing is read.

        Returns:
          The model with its `base`.
        """
        return self

    # What losses and samplers call.

    def denoise(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Array:
        """Estimates the data, in one pass.

        Args:
          x: the state, `[B, L, d]`.
          t: its time.
          z: the earlier estimate `[B, L, d]`; zeros for a cold start.
          cond: the controls, and any prompt.

        Returns:
          The new estimate, `[B, L, d]`.
        """
        return pin(self.head.estimate(self, x, z, t, t, self.conditioned(cond)), cond)

    def two_time(self, x: Array, s: Time, t: Time, cond: Cond = None) -> Array:
        """Computes a flow map's two-time denoiser `δ_{s,t}(x)`, in one pass.

        Args:
          x: the state, `[B, L, d]`.
          s: its time.
          t: the end of the jump.
          cond: the controls, and any prompt.

        Returns:
          δ `[B, L, d]`, from which `jump` gives the state at time t.
        """
        if self.one_time:
            raise UserError(
                "two_time needs a flow map, and this model is a teacher, trained with s = t alone: "
                "give its denoise to sample_flow, or distil it first"
            )
        return pin(self.head.estimate(self, x, None, s, t, self.conditioned(cond)), cond)

    def draft(self, x: Array, t: Array, z: Array, cond: Cond = None) -> Array:
        """Predicts a whole text from a noisy state, in one pass of a flow map.

        Args:
          x: the state, `[B, L, d]`.
          t: its time.
          z: the last draft `[B, L, d]`, which some heads read.
          cond: the controls, and any prompt.

        Returns:
          The text's latents, `[B, L, d]`.
        """
        return self.head.drafter(self)(x, t, z, cond)[0]

    def readout(self, x: Array, cond: Cond = None) -> Readout:
        """Decodes latents without multiplying out the logits, which saves memory.

        Args:
          x: latents at t = 1, `[B, L, d]`.
          cond: the controls.

        Returns:
          The logits of `decode`, in factored form.
        """
        return self.head.readout(self, x, self.conditioned(cond))

    def decode(self, x: Array, cond: Cond = None) -> Array:
        """Decodes latents to logits.

        Args:
          x: latents at t = 1, `[B, L, d]`.
          cond: the controls.

        Returns:
          The logits, `[B, L, V]`.
        """
        return self.readout(x, cond).logits()

    def likeliest(self, x: Array, cond: Cond = None) -> Array:
        """Decodes a sampler's last state to ids.

        Args:
          x: latents at t = 1, `[B, L, d]`.
          cond: the controls.

        Returns:
          The likeliest id at each position, `[B, L]`.
        """
        return argmax(self.readout(x, cond))

    def embed(self, ids: Array) -> Array:
        """Looks ids up in the table.

        Args:
          ids: the model's ids, `[B, L]`.

        Returns:
          Their latents, `[B, L, d]`.
        """
        return jnp.asarray(self.table)[ids]

    def with_controls(self, **controls: float) -> Self:
        """Fixes some controls of one model, where a loss gives the same `cond` to several.

        Args:
          **controls: values such as `temperature=0.8`.

        Returns:
          A model whose `denoise`, `two_time` and `readout` add them to `cond`. A control that
          would cost extra work is left out where it has its default.
        """
        off = options.defaults(heads.costly_controls()).items()
        given = dict(self.controls) | controls
        return self.replace(controls=tuple(item for item in given.items() if item not in off))

    def plan_flow(
        self, noise: Array, num_steps: int, key: Array | None
    ) -> tuple[Denoise, Array, Array]:
        """Prepares the arguments of `sample_flow`.

        Args:
          noise: standard normal noise, `[B, L, d]`.
          num_steps: N, the number of sampling steps.
          key: draws the times at random. With None they are evenly spaced quantiles.

        Returns:
          The denoiser, the first state `[B, L, d]`, and the grid of times `[N + 1]`.
        """
        grid = times.time_grid(num_steps, self.flow.quantile, key=key)
        return self.denoise, self.flow.noise_scale * noise, grid

    # What a head calls.

    def conditioned(self, cond: Cond) -> Cond:
        """Adds the controls that `with_controls` has fixed.

        Args:
          cond: the conditioning of one call.

        Returns:
          `cond`, with those controls.
        """
        fixed = {name: jnp.asarray(value) for name, value in self.controls}
        return {**(cond or {}), **fixed} or None

    def trunk(
        self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond, *, decoding: bool = False
    ) -> tuple[Array, Tree]:
        """Applies the network once. Any prompt is already in x and z.

        Args:
          x: the state, `[B, L, d]`.
          z: the earlier estimate `[B, L, d]`. None stands for zero.
          s: the time of x.
          t: the end of the jump.
          cond: the controls.
          decoding: whether this is the pass that decodes a finished text.

        Returns:
          The regression of the clean latents `[B, L, d]`, and the result of `Head.layers`.
        """
        scalars = {"guidance": 1.0, "phase": FIRST_PHASE, **(cond or {})}
        cond = {name: row_times(value, x) for name, value in scalars.items()}  # type: ignore[arg-type]
        s, t = self.flow.warped(jnp.stack([row_times(s, x), row_times(t, x)]))
        z = jnp.zeros_like(x) if z is None else z
        estimate = self.network.apply({"params": self.params}, x, z, s, t, cond)
        if (shape := jnp.shape(estimate)) != x.shape:  # type: ignore[arg-type]
            raise ValueError(f"the network gives {shape} for a state of {x.shape}")
        return jnp.asarray(estimate, jnp.float32), None

    # What training calls.

    def batch(self, ids: Array) -> dict[str, Array]:
        """Makes the batch that a loss takes, for a latent space without a frozen encoder.

        Args:
          ids: the rows, `[B, L]`.

        Returns:
          The ids as `tokens`, and their latents as `x1`.
        """
        return {"x1": self.embed(ids), "tokens": ids}

    def fresh_params(self, key: Array, length: int = 1) -> Tree:
        """Initialises the network.

        Args:
          key: a JAX random key.
          length: the length of its rows.

        Returns:
          Random parameters.
        """
        x, t = jnp.zeros((1, length, self.latent_dim)), jnp.zeros(1)
        return self.network.init(key, x, x, t, t, {"guidance": t, "phase": t})["params"]

    def abstract_params(self, length: int = 1) -> Tree:
        """Finds the shapes of the parameters, without making any.

        Args:
          length: the length of the network's rows.

        Returns:
          A tree of `jax.ShapeDtypeStruct`.
        """
        bare = self.replace(params=None)
        return jax.eval_shape(lambda m: m.fresh_params(jax.random.key(0), length), bare)

    def params_from_counts(self, counts: np.ndarray) -> Tree:
        """Initialises the parameters of a new teacher that start from the tokens' frequencies.

        Args:
          counts: how often each id occurs in the training data, `[V]`.

        Returns:
          A tree of only those parameters.
        """
        return {}

    def kept_params(self, other: "Model") -> Tree:
        """Picks the parameters that a model of another size takes from this one.

        Args:
          other: a student or critic that otherwise starts at random.

        Returns:
          A tree of only those parameters.
        """
        return {}

    def check(self, stage: str, space: Space) -> None:
        """Refuses settings of the network that cannot work, together or with these latents.

        Args:
          stage: the name of the stage, for error messages.
          space: the latent space.
        """
        if space.reads_context:
            raise UserError(f"a {self.family.name} network needs {stage}.latents.kind=table")

    def unused_settings(self) -> dict[str, str]:
        """Returns the keys of its stage that this network does not read, each with the reason."""
        return {}

    def resized(self, **settings: object) -> Self:
        """Changes fields of the network.

        Args:
          **settings: the fields' new values.

        Returns:
          A model of the changed network.
        """
        return self.replace(network=self.network.clone(**settings))  # type: ignore[arg-type]

    def with_compute(self, **settings: object) -> Self:
        """Changes how the network computes.

        Args:
          **settings: `dtype` or `remat`. Each is skipped where the network has no such field.

        Returns:
          A model with the same parameters.
        """
        known = {name: value for name, value in settings.items() if hasattr(self.network, name)}
        return self.replace(network=self.network.clone(**known))  # type: ignore[arg-type]

    def as_student(self) -> Self:
        """Returns the model, without parameters, that a student of this one starts as."""
        return self.replace(params=None)

    def with_phase(self) -> Self | None:
        """Returns the model that also reads `cond["phase"]`, as ELF* must; None if it cannot."""
        return self

    def describe(self) -> Json:
        """Returns the `network` and `flow` as JSON, from which `Family.build` makes the model."""
        names = (f.name for f in dataclasses.fields(self.network) if f.name not in _NOT_STORED)
        fields = {name: options.Option(object, getattr(self.network, name)) for name in names}
        network = {"family": self.family.name, **options.defaults(fields)}
        return {"network": network, "flow": dataclasses.asdict(self.flow)}


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """A kind of network, from which models are built.

    Attributes:
      name: the family's name in a run's manifest.
      network: a Flax module's class. Its fields are the keys of a stage's `network`, but for
        `vocab_size`, `latent_dim`, `dtype` and `remat`, which are filled in if it has them.
      model: says how the network is called: `Model` for latents, `TokenModel` for tokens.
      sizes: named sets of fields, for `network.size`.
      pass_flops: `pass_flops(network, length)` counts the FLOPs of one pass over one row.
    """

    name: str
    network: type[nn.Module]
    model: type[Model] = Model
    sizes: Mapping[str, Mapping[str, int]] = dataclasses.field(default_factory=dict)
    pass_flops: Callable[..., float] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.network, type) and issubclass(self.network, nn.Module)):
            raise UserError("a Family takes a name and a Flax module's class, not an instance")

    @property
    def options(self) -> dict[str, options.Option]:
        """The keys of a stage's `network`."""
        fields = options.of(self.network).items()
        known = {k: v for k, v in fields if k not in (*_NOT_STORED, *_FROM_THE_TEXT)}
        size = options.Option(Annotated[str, OneOf(tuple(self.sizes))], None)
        return {"size": size, **known} if self.sizes else known

    def fields(self, settings: Json, key: str) -> Json:
        """Checks a stage's `network`, and expands its named size.

        Args:
          settings: that section. A value of None is unset.
          key: the section's dotted key, for error messages.

        Returns:
          The fields of the Flax module that it sets.
        """
        given = {name: value for name, value in settings.items() if value is not None}
        for name, value in given.items():
            if name not in self.options:
                takes = ", ".join(self.options) or "none"
                raise UserError(f"{key}.{name} is not a field of {self.name}, which has {takes}")
            if callable(value):
                raise UserError(f"{key}.{name} cannot be stored; make it the field's default")
            options.check(f"{key}.{name}", value, self.options[name].annotation)
        size = self.sizes[given.pop("size")] if self.sizes and "size" in given else {}
        return {**size, **given}

    def build(self, network: Json, flow: Json, table: Tree = None) -> Model:
        """Makes a model without parameters.

        Args:
          network: fields of the Flax module. Any that it lacks are skipped.
          flow: the fields of `Flow`.
          table: the table of latents `[V, d]`, if the space has one.

        Returns:
          The model.
        """
        known = options.of(self.network)
        fields = {
            k: tuple(v) if isinstance(v, list) else v for k, v in network.items() if k in known
        }
        return self.model(None, table, self.network(**fields), Flow(**flow), self)


def log_frequency(counts: np.ndarray) -> np.ndarray:
    """Computes the log frequency of each token, as if each had occurred once more.

    Args:
      counts: how often each token occurs, `[V]`.

    Returns:
      The log frequencies, `[V]`.
    """
    return np.asarray(np.log((counts + 1) / (counts + 1).sum()), np.float32)


def count_params(params: Tree) -> int:
    """Counts parameters.

    Args:
      params: a tree of arrays, or of their shapes.

    Returns:
      The total number of entries.
    """
    return sum(leaf.size for leaf in jax.tree.leaves(params))
