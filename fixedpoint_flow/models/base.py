"""What every model is: a network with its weights bound."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fixedpoint_flow.core import times
from fixedpoint_flow.core.flow import row_times
from fixedpoint_flow.core.pinning import pin, pinned
from fixedpoint_flow.core.readout import Readout, argmax
from fixedpoint_flow.core.types import Array, Cond, Denoise, Quantile, Time, Tree
from fixedpoint_flow.objectives.cdeq import FIRST_PHASE
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, OneOf, Positive

if TYPE_CHECKING:
    from fixedpoint_flow.models.family import Family

_QUANTILES = {"logit_normal": times.logit_normal, "gumbel": times.gumbel}
NOT_STORED = ("parent", "name", "remat", "dtype")


@dataclasses.dataclass(frozen=True)
class Flow:
    """The noise, times and guidance that a teacher was trained with, and its students inherit.

    With `warp`, a network is told each time's quantile level in place of the time. Then 0 and 1,
    where every sample starts and ends, lie next to times that training draws often.
    """

    noise_scale: Positive = 2.0
    times: Annotated[str, OneOf(tuple(_QUANTILES))] = "logit_normal"
    time_loc: float = -1.5
    time_scale: Positive = 0.8
    guidance_min: Positive = 0.5
    guidance_max: Positive = 5.0
    warp: bool = False

    @property
    def quantile(self) -> Quantile:
        """The distribution of times."""
        return _QUANTILES[self.times](self.time_loc, self.time_scale)

    @property
    def guidance(self) -> tuple[float, float]:
        """The range of guidance weights."""
        return self.guidance_min, self.guidance_max

    def loss_options(self) -> Json:
        """The keyword arguments that every flow loss takes."""
        return {
            "noise_scale": self.noise_scale,
            "quantile": self.quantile,
            "guidance": self.guidance,
        }


def read_cond(cond: Cond, name: str, default: float, x: Array) -> Array:
    """An entry of `cond`, as `[B]`."""
    return row_times((cond or {}).get(name, default), x)


def log_frequency(counts: np.ndarray) -> np.ndarray:
    """Of each token, if each had occurred once more."""
    return np.asarray(np.log((counts + 1) / (counts + 1).sum()), np.float32)


def nearest(x: Array, table: Array, bias: Array | float = 0.0) -> Readout:
    """Logits whose largest, but for the bias, is the row of the table nearest to x."""
    return Readout(x, table.T, bias - jnp.sum(table**2, axis=-1) / 2)


class Model(struct.PyTreeNode):
    """A network and its weights, as a tree: pass it to `jit`, or `replace(params=...)`.

    This class serves any network `(x, z, s, t, cond) -> estimate` over a table of latents, and
    decodes to the nearest row. Token ids count through the run's vocabulary.

    Attributes:
      one_time: these weights were trained with s = t alone, so `two_time` is refused.
      prompt_guidance: the κ of `pinned`. Every call pins the prompt of its `cond`.
    """

    params: Tree
    table: Tree
    network: nn.Module = struct.field(pytree_node=False)
    flow: Flow = struct.field(pytree_node=False)
    family: "Family" = struct.field(pytree_node=False)
    one_time: bool = struct.field(pytree_node=False, default=False)
    prompt_guidance: float = struct.field(pytree_node=False, default=1.0)

    control = "guidance"
    """The entry of `cond` that samplers set, to trade entropy for likelihood; or empty."""

    inner_latents = ""
    """Empty where a stage's settings choose the latents; else "learned" or "none"."""

    has_random_grid = True
    """Whether `plan_flow` can draw its times at random."""

    unsaid_at_zero: ClassVar[tuple[str, ...]] = ()
    """Fields of the network that came after a release. At 0 they are left out of `describe`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.replace = _replace  # type: ignore[method-assign, assignment]

    @classmethod
    def suited_to(cls, network: nn.Module) -> type["Model"]:
        """The class that calls a network with these settings."""
        return cls

    @property
    def knob(self) -> str:
        """Another name for `control`."""
        return self.control

    @property
    def controls(self) -> tuple[str, ...]:
        """Every entry of `cond` that samplers set."""
        return (self.control,) if self.control else ()

    @property
    def latent_dim(self) -> int:
        """The d of states `[B, L, d]`."""
        return int(self.table.shape[1])

    @property
    def dtype(self) -> np.dtype:
        """The precision that the network computes in."""
        return jnp.dtype(getattr(self.network, "dtype", None) or jnp.float32)

    @property
    def decoder_passes(self) -> int:
        """The network passes that decoding takes: 1, or 0 for a table look-up."""
        return 0

    def _span(self, x: Array, s: Time, t: Time) -> Array:
        span = jnp.stack([row_times(s, x), row_times(t, x)])
        if self.flow.warp:
            return times.logit_normal_level(span, self.flow.time_loc, self.flow.time_scale)
        return span

    def _estimate(self, x: Array, z: Array | None, s: Time, t: Time, cond: Cond) -> Array:
        """One pass. `z=None` stands for zero."""
        cond = {"guidance": 1.0, "phase": FIRST_PHASE, **(cond or {})}  # type: ignore[dict-item]
        cond = {name: row_times(value, x) for name, value in cond.items()}
        inputs = x, jnp.zeros_like(x) if z is None else z, *self._span(x, s, t), cond
        estimate = jnp.asarray(self.network.apply({"params": self.params}, *inputs), jnp.float32)
        if estimate.shape != x.shape:
            raise ValueError(f"the network gives {estimate.shape} for a state of {x.shape}")
        return estimate

    def _pinned(
        self, call: Callable[..., Tree], x: Array, z: Array | None, s: Time, t: Time, cond: Cond
    ) -> Tree:
        """`call(x, z, s, t, cond)`, with the prompt moved from `cond` into x and z."""
        return pinned(lambda x, z, cond: call(x, z, s, t, cond), x, z, cond, self.prompt_guidance)

    def denoise(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Array:
        """The estimate of the data from state x at time t, given the earlier estimate z."""
        return pin(self._pinned(self._estimate, x, z, t, t, cond), cond)

    def two_time(self, x: Array, s: Time, t: Time, cond: Cond = None) -> Array:
        """The two-time denoiser `δ_{s,t}(x)` of a flow-map student."""
        if self.one_time:
            raise UserError(
                "two_time needs a flow map, and this model is a teacher, trained with s = t alone: "
                "give its denoise to sample_flow, or distil it first"
            )
        return pin(self._pinned(self._estimate, x, None, s, t, cond), cond)

    def draft(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Array:
        """A flow map's whole text from state x. z is its last draft, which it may read."""
        return self.two_time(x, t, 1.0, cond)

    def features(self, x: Array, t: Time, z: Array, cond: Cond = None) -> Array:
        """A vector for each position, for `mmd_loss`."""
        return self.denoise(x, t, z, cond)

    def readout(self, x: Array, cond: Cond = None) -> Readout:
        """The logits of `decode`, not yet multiplied out."""
        return nearest(x, self.table)

    def decode(self, x: Array, cond: Cond = None) -> Array:
        """Token logits `[B, L, V]` for latents at t = 1."""
        return self.readout(x, cond).logits()

    def likeliest(self, x: Array, cond: Cond = None) -> Array:
        """The token ids that a sampler's last state decodes to."""
        return argmax(self.readout(x, cond))

    def embed(self, ids: Array) -> Array:
        """The table's latents for token ids."""
        return jnp.asarray(self.table)[ids]

    def batch(self, ids: Array) -> dict[str, Array]:
        """What a loss gets for these rows, where no encoder makes the latents."""
        return {"x1": self.embed(ids), "tokens": ids}

    def plan_flow(
        self, noise: Array, num_steps: int, key: Array | None
    ) -> tuple[Denoise, Array, Array]:
        """The denoiser, start and grid for `sample_flow`, from standard normal noise."""
        grid = times.time_grid(num_steps, self.flow.quantile, key=key)
        return self.denoise, self.flow.noise_scale * noise, grid

    def fresh_params(self, key: Array, length: int = 1) -> Tree:
        """Initial weights, for rows of this length."""
        x, t = jnp.zeros((1, length, self.latent_dim)), jnp.zeros(1)
        return self.network.init(key, x, x, t, t, {"guidance": t, "phase": t})["params"]

    def abstract_params(self, length: int = 1) -> Tree:
        """The tree of the weights, as shapes only."""
        bare = self.replace(params=None)
        return jax.eval_shape(lambda m: m.fresh_params(jax.random.key(0), length), bare)

    def params_from_counts(self, counts: np.ndarray) -> Tree:
        """The weights of a new teacher that start from how often each token occurs."""
        return {}

    def kept_params(self, other: "Model") -> Tree:
        """The weights of this model that `other` takes, though it starts afresh."""
        return {}

    def check(self, stage: str, contextual: bool) -> None:
        """Refuses settings of the network that cannot work, together or with these latents."""
        if contextual:
            raise UserError(f"a {self.family.name} network needs {stage}.latents.kind=table")

    def unused_settings(self) -> dict[str, str]:
        """The keys of its stage that this kind of network does not read, each with the reason."""
        return {}

    def resized(self, **settings: object) -> Self:
        """The model with these settings of its network changed."""
        return self.replace(network=self.network.clone(**settings))  # type: ignore[arg-type]

    def as_student(self) -> Self:
        """The model that a student of this one starts as."""
        return self.replace(params=None)

    def with_phase(self) -> Self | None:
        """The model that also reads `cond["phase"]`, as ELF* must; None if it cannot."""
        return self

    def student_network(self, kind: str) -> nn.Module:
        """The network of a student of one of our kinds."""
        student = self.as_student()
        return (kind == "elf_star" and student.with_phase() or student).network

    def with_compute(self, **settings: object) -> Self:
        """The same model with another `dtype` or `remat`, where its network has that field."""
        known = {name: value for name, value in settings.items() if hasattr(self.network, name)}
        return self.replace(network=self.network.clone(**known))  # type: ignore[arg-type]

    def describe(self) -> Json:
        """The architecture and the flow as JSON, from which `Family.build` makes it again."""
        names = (f.name for f in dataclasses.fields(self.network) if f.name not in NOT_STORED)
        fields = {name: options.Option(object, getattr(self.network, name)) for name in names}
        fields = {k: v for k, v in fields.items() if v.default or k not in self.unsaid_at_zero}
        network = {"family": self.family.name, **options.defaults(fields)}
        return {"network": network, "flow": dataclasses.asdict(self.flow)}


def _replace(self: Model, **updates: Tree) -> Model:
    """Other weights may have been trained as a flow map."""
    fresh: Json = {"one_time": False} if "params" in updates else {}
    return dataclasses.replace(self, **fresh | updates)


Model.replace = _replace  # type: ignore[method-assign, assignment]


def count_params(params: Tree) -> int:
    """The number of weights."""
    return sum(leaf.size for leaf in jax.tree.leaves(params))
