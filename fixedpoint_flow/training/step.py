"""One update, compiled over a mesh.

A batch is cut into groups of `group_size` rows. Each group has its own random key and its own
static split into decoder, diagonal and other rows. Devices and accumulation only share out whole
groups, so neither changes the update. A group holds each of its texts `reuse` times, encoded once.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

from fixedpoint_flow import devices, memory
from fixedpoint_flow.core.types import Array
from fixedpoint_flow.data.latents import Encoder
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.runs.models import Model, param_shapes
from fixedpoint_flow.training.objectives import stage_objective
from fixedpoint_flow.training.optimizer import make_optimizer

_SMALLEST_SHARDED = 1024
_log = logging.getLogger(__name__)


class State(NamedTuple):
    """All that training changes."""

    params: Any
    ema: Any
    optimizer: Any


class Frozen(NamedTuple):
    """All that it does not. `student` has no weights of its own here."""

    student: Model
    teacher: Model | None
    encoder: Encoder | None


def count_devices(stage: Mapping[str, Any], accumulate: int, available: int) -> int:
    """How many of the devices can each take the same number of groups."""
    groups = stage["batch_size"] // stage["group_size"]
    if groups % accumulate:
        raise UserError(
            f"compute.accumulate={accumulate} does not divide the {groups} groups of a batch "
            f"(batch_size {stage['batch_size']} / group_size {stage['group_size']})"
        )
    usable = math.gcd(groups // accumulate, available)
    if usable < available and jax.process_count() > 1:
        raise UserError(
            f"{groups // accumulate} groups at a time cannot be shared among {available} devices; "
            "lower group_size or compute.accumulate"
        )
    return usable


class Update:
    """The compiled update of a stage, with the shapes and shardings of its arguments."""

    def __init__(self, stage: Mapping[str, Any], compute: Mapping[str, Any], student: Model):
        self._stage, self._fsdp = stage, compute["fsdp"]
        accumulate = compute["accumulate"]
        count = count_devices(stage, accumulate, jax.device_count())
        if count < jax.device_count():
            _log.warning("using %d of %d devices; lower group_size", count, jax.device_count())
        self.mesh = devices.make_mesh(jax.devices()[:count])
        groups = stage["batch_size"] // stage["group_size"]
        self.batch_shape = (accumulate, groups // accumulate, stage["group_size"] // stage["reuse"])
        self.batch_sharding = devices.along(self.mesh, 1)
        self._objective = stage_objective(stage)
        self._optimizer = make_optimizer(stage, self.mesh)
        self.state_shapes = self.abstract(jax.eval_shape(self._start, param_shapes(student)))
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.state_shapes)
        self.apply = jax.jit(
            self._apply,
            out_shardings=(self._shardings, devices.along(self.mesh, None)),
            donate_argnums=0,
            compiler_options=memory.frugal_schedule(),
        )

    def sharding(self, leaf: Any) -> jax.sharding.NamedSharding:
        """Under FSDP a weight is split along its longest axis that divides; else it is copied."""
        axes = [i for i, n in enumerate(leaf.shape) if n % self.mesh.size == 0]
        if not (self._fsdp and axes and math.prod(leaf.shape) >= _SMALLEST_SHARDED):
            return devices.along(self.mesh, None)
        return devices.along(self.mesh, max(axes, key=lambda i: leaf.shape[i]))

    def abstract(self, tree: Any) -> Any:
        """The shapes, types and shardings that `place` would give."""
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=self.sharding(a)), tree
        )

    def arguments(self, frozen: Frozen, length: int) -> tuple[Any, ...]:
        """Shapes for every argument of `apply`, to lower or compile it without any data."""
        shape = (*self.batch_shape, length)
        ids = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self.batch_sharding)
        stop = jax.ShapeDtypeStruct((self.mesh.size,), bool, sharding=devices.along(self.mesh, 0))
        return self.state_shapes, self.abstract(frozen), 0, 0, ids, stop

    def compile(self, frozen: Frozen, length: int) -> jax.stages.Compiled:
        """`apply`, for rows of this length."""
        program = self.apply.lower(*self.arguments(frozen, length)).compile()
        memory.return_freed()
        return program

    def place(self, tree: Any) -> Any:
        """Puts weights that every process holds onto the mesh."""
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, self.sharding(a), lambda i: a[i]),
            jax.device_get(tree),
        )

    def _start(self, params: Any) -> State:
        return State(params, params, self._optimizer.init(params))

    def start(self, seed: int, student: Model, given: Mapping[str, Any]) -> State:
        """The first state: the `given` weights, and fresh ones where the network has more."""

        def first(student: Model, given: Any) -> State:
            fresh = student.fresh_params(jax.random.key(seed))
            merged = {**traverse_util.flatten_dict(fresh), **traverse_util.flatten_dict(given)}
            return self._start(traverse_util.unflatten_dict(merged))

        state: State = jax.jit(first, out_shardings=self._shardings)(student, self.place(given))
        return state

    def _loss(self, params: Any, frozen: Frozen, keys: Array, ids: Array) -> tuple[Array, Any]:
        student = frozen.student.replace(params=params)

        def group(key: Array, ids: Array) -> Any:
            x1 = student.embed(ids) if frozen.encoder is None else frozen.encoder(ids)
            batch = {"x1": x1, "tokens": ids}
            batch = jax.tree.map(lambda a: jnp.concatenate([a] * self._stage["reuse"]), batch)
            loss, metrics = self._objective(jax.random.split(key), student, frozen.teacher, batch)
            return {**metrics, "loss": loss}

        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):  # For the TPU's attention.
            metrics = jax.vmap(group, spmd_axis_name=devices.AXIS)(keys, ids)
        metrics = jax.tree.map(jnp.mean, metrics)
        return metrics["loss"], metrics

    def _gradient(self, params: Any, frozen: Frozen, key: Array, ids: Array) -> tuple[Any, Any]:
        numbers = jnp.arange(math.prod(ids.shape[:2])).reshape(ids.shape[:2])
        keys = jax.vmap(jax.vmap(lambda number: jax.random.fold_in(key, number)))(numbers)

        def part(i: Any) -> tuple[Any, Any]:
            grads, metrics = jax.grad(self._loss, has_aux=True)(params, frozen, keys[i], ids[i])
            return jax.lax.with_sharding_constraint(grads, self._shardings.params), metrics

        if len(ids) == 1:
            return part(0)
        zero = optax.tree.zeros_like(jax.eval_shape(part, 0))
        total = jax.lax.fori_loop(0, len(ids), lambda i, sum_: optax.tree.add(sum_, part(i)), zero)
        mean: tuple[Any, Any] = optax.tree.scale(1 / len(ids), total)
        return mean

    def _apply(
        self, state: State, frozen: Frozen, seed: Array, step: Array, ids: Array, stop: Array
    ) -> tuple[State, dict[str, Array]]:
        """`stop` has a flag for each device, so that all processes hear of a signal together."""
        key = jax.random.fold_in(jax.random.key(seed), step)
        grads, metrics = self._gradient(state.params, frozen, key, ids)
        updates, optimizer = self._optimizer.update(grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        ema = optax.incremental_update(params, state.ema, 1 - self._stage["ema"])
        norm = optax.tree.norm(grads)
        finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])
        state = optax.tree.where(finite, State(params, ema, optimizer), state)
        return state, {**metrics, "grad_norm": norm, "finite": finite, "stop": stop.any()}
