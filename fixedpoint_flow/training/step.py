"""One update, compiled over a mesh.

A batch is cut into groups of `group_size` rows. Each group has its own random key and its own
static split into decoder, diagonal and other rows. Devices and accumulation only share out whole
groups, so neither changes the update. A group holds each of its texts `reuse` times, encoded once.
"""

import functools
import logging
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax.sharding import Mesh

from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.core import chips
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.hardware import devices, memory, xla
from fixedpoint_flow.hardware.devices import SPLIT, WHOLE
from fixedpoint_flow.methods.base import Terms
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.training.building import Networks
from fixedpoint_flow.training.losses import group_loss
from fixedpoint_flow.training.optimizer import ema_decay, make_optimizer

_SMALLEST_SHARDED, _LAST_KEY = 1024, 2**31 - 1
_STUDENT = ""
_WHOLE_LOSS = Terms(("loss",), lambda grads: grads)
_log = logging.getLogger(__name__)

Metrics = dict[str, Array]


class State(NamedTuple):
    """Everything that training changes.

    Attributes:
      params: the student's parameters.
      ema: the exponential moving average of `params`.
      optimizer: the state of the student's optimiser.
      auxiliaries: the `params` and `optimizer` of each auxiliary network, by its name.
      teacher: the student's parameters at the start of this round; None without rounds.
    """

    params: Tree
    ema: Tree
    optimizer: Tree
    auxiliaries: dict[str, dict[str, Tree]]
    teacher: Tree


def share_devices(stage: Stage, available: Sequence[jax.Device]) -> Mesh:
    """Chooses as many devices as can each take the same number of a batch's groups.

    Args:
      stage: the stage's settings.
      available: the devices to choose from.

    Returns:
      The mesh of the chosen devices.

    Raises:
      UserError: if a job of several processes would leave a device idle.
    """
    groups, count = stage.groups, len(available)
    usable = max(n for n in range(1, count + 1) if groups % n == 0)
    if usable < count:
        problem = (
            f"a batch has {groups} group(s), which {count} devices cannot share equally; make "
            f"batch_size a multiple of {count} times group_size ({stage.group_size})"
        )
        if jax.process_count() > 1:
            raise UserError(problem)
        _log.warning("using %d of %d devices: %s", usable, count, problem)
    return devices.make_mesh(available[:usable])


def _with_params(networks: Networks, name: str, params: Tree) -> Networks:
    if name == _STUDENT:
        return networks._replace(student=networks.student.replace(params=params))
    model = networks.auxiliaries[name].replace(params=params)
    return networks._replace(auxiliaries={**networks.auxiliaries, name: model})


def _in_state(networks: Networks, state: State) -> Networks:
    """Returns the networks with the parameters that the state holds."""
    networks = _with_params(networks, _STUDENT, state.params)
    if state.teacher is not None:
        networks = networks._replace(teacher=networks.student.replace(params=state.teacher))
    for name, own in state.auxiliaries.items():
        networks = _with_params(networks, name, own["params"])
    return networks


class TrainStep:
    """The compiled update of a stage, with the shapes and shardings of its arguments.

    Each device works through its groups in `accumulate` parts. With `fsdp` it keeps only its share
    of the state, and gathers the parameters once an update.

    `loss(state, networks, step, key, ids)` computes the loss of the EMA parameters on each group of
    a batch, `[groups]`.
    """

    def __init__(
        self,
        stage: Stage,
        networks: Networks,
        length: int,
        mesh: Mesh,
        *,
        accumulate: int = 1,
        fsdp: bool = False,
        remat: bool = False,
    ):
        self._stage, self._length, self._fsdp = stage, length, fsdp
        self.mesh, self.accumulate, self.remat = mesh, accumulate, remat
        self.batch_shape = (stage.groups, stage.group_size // stage.reuse)
        self.batch_sharding = devices.along(mesh, 0)
        self._optimizers = {
            name: make_optimizer(stage, mesh, networks.student.dtype, stage.auxiliaries.get(name))
            for name in (_STUDENT, *stage.auxiliaries)
        }
        self._networks = devices.copied(networks, mesh)
        shapes = jax.eval_shape(functools.partial(self._first_state, 0), self._networks, {})
        self._shardings = jax.tree.map(self._sharding, shapes)
        self.state_shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=self._sharding(a)), shapes
        )
        self._jitted = jax.jit(
            self._apply,
            out_shardings=(self._shardings, devices.along(mesh, None)),
            donate_argnums=0,
            compiler_options=xla.options(),
        )
        self.loss = jax.jit(self._measure, compiler_options=xla.options(seldom_run=True))
        self._gather = jax.jit(lambda tree: tree, out_shardings=devices.along(mesh, None))

    def _sharding(self, leaf: jax.ShapeDtypeStruct) -> jax.sharding.NamedSharding:
        """Under FSDP, splits a large array along its longest divisible axis; else copies it."""
        axes = [i for i, n in enumerate(leaf.shape) if n % self.mesh.size == 0]
        if not (self._fsdp and axes and math.prod(leaf.shape) >= _SMALLEST_SHARDED):
            return devices.along(self.mesh, None)
        return devices.along(self.mesh, max(axes, key=lambda i: leaf.shape[i]))

    def trace(self) -> jax.stages.Traced:
        """Traces the update of `(state, networks, seed, step, ids, stop)` without any data."""
        shape = (*self.batch_shape, self._length)
        ids = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self.batch_sharding)
        stop = jax.ShapeDtypeStruct((self.mesh.size,), bool, sharding=self.batch_sharding)
        return self._jitted.trace(self.state_shapes, self._networks, 0, 0, ids, stop)

    def trace_start(self) -> jax.stages.Traced:
        """Traces the initialisation of the state without any data."""
        return jax.jit(self._first_state).trace(0, self._networks, {})

    def compile(self) -> jax.stages.Compiled:
        """Compiles the update that `trace` gives."""
        program = self.trace().lower().compile()
        memory.return_freed()
        return program

    def place(self, tree: Tree) -> Tree:
        """Copies arrays to each device of the mesh.

        Args:
          tree: arrays that every process holds whole.

        Returns:
          The same tree, replicated over the mesh.
        """
        whole = devices.along(self.mesh, None)
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, whole, lambda i: a[i]),
            jax.device_get(tree),
        )

    def fetch(self, tree: Tree) -> Tree:
        """Gathers arrays from the devices into each process's memory.

        Args:
          tree: a part of the state, which may be sharded.

        Returns:
          The same tree, of whole NumPy arrays.
        """
        return jax.tree.map(np.asarray, self._gather(tree))

    def batch(self, numbers: np.ndarray, read: Callable[[np.ndarray], np.ndarray]) -> jax.Array:
        """Reads a batch onto the mesh. Each process reads only its own devices' rows.

        Args:
          numbers: the numbers of the batch's rows, `[groups * rows]`.
          read: gives the token ids `[..., L]` for an array of row numbers.

        Returns:
          The token ids `[groups, rows, L]`, sharded by group.
        """
        chosen = numbers.reshape(self.batch_shape)
        return jax.make_array_from_callback(
            (*self.batch_shape, self._length),
            self.batch_sharding,
            lambda share: read(chosen[(share or ())[:-1]]),
        )

    def _first_state(self, seed: int, networks: Networks, given: Tree) -> State:
        key, student = jax.random.key(seed), networks.student
        fresh = student.fresh_params(key, self._length)
        merged = {**traverse_util.flatten_dict(fresh), **traverse_util.flatten_dict(given)}
        params, auxiliaries = traverse_util.unflatten_dict(merged), {}
        for number, (name, model) in enumerate(networks.auxiliaries.items()):
            own = params
            if model.describe() != student.describe():
                own = model.fresh_params(jax.random.fold_in(key, number), self._length)
                own |= student.replace(params=params).kept_params(model)
            auxiliaries[name] = {"params": own, "optimizer": self._optimizers[name].init(own)}
        teacher = params if self._stage.rounds > 1 else None
        return State(params, params, self._optimizers[_STUDENT].init(params), auxiliaries, teacher)

    def start(self, seed: int, networks: Networks, given: Tree) -> State:
        """Initialises the training state on the mesh.

        Args:
          seed: the seed of the fresh parameters.
          networks: the stage's networks.
          given: the student's parameters that are not to be fresh; some, all or none of them.

        Returns:
          The state before the first update.
        """
        first = jax.jit(self._first_state, out_shardings=self._shardings)
        state: State = first(seed, networks._replace(teacher=None, encoder=None), self.place(given))
        return state

    def _metrics(
        self, params: Tree, name: str, networks: Networks, step: Array, keys: Array, ids: Array
    ) -> Metrics:
        """Computes each group's metrics, as a function of the parameters of network `name`."""
        stage, networks = self._stage, _with_params(networks, name, params)
        networks = networks._replace(
            student=networks.student.with_compute(remat=self.remat),
            auxiliaries={
                k: m.with_compute(remat=self.remat) for k, m in networks.auxiliaries.items()
            },
        )
        clocks = {
            "progress": step / stage.steps,
            "round_index": step // (stage.steps // stage.rounds),
        }
        groups = jax.vmap(lambda key, ids: group_loss(stage, name, key, networks, ids, clocks))
        return dict(groups(keys, ids))

    def _loss(self, term: str, *arguments: Tree) -> tuple[Array, Metrics]:
        metrics = jax.tree.map(jnp.mean, self._metrics(*arguments))
        return metrics[term], metrics

    def _in_parts(self, key: Array, ids: Array) -> tuple[Array, Array]:
        """Returns the keys and ids of this device's groups, as `[accumulate, groups, ...]`."""
        numbers = jax.lax.axis_index(devices.AXIS) * len(ids) + jnp.arange(len(ids))
        keys = jax.vmap(lambda number: jax.random.fold_in(key, number))(numbers)
        keys, ids = (a.reshape(self.accumulate, -1, *a.shape[1:]) for a in (keys, ids))
        return keys, ids

    def _measure(
        self, state: State, networks: Networks, step: Array, key: Array, ids: Array
    ) -> Array:
        def each(params: Tree, networks: Networks, step: Array, key: Array, ids: Array) -> Array:
            part = functools.partial(self._metrics, params, _STUDENT, networks, step)
            losses = jax.lax.map(lambda groups: part(*groups)["loss"], self._in_parts(key, ids))
            return jnp.asarray(jax.lax.all_gather(losses.ravel(), devices.AXIS, tiled=True))

        spread = devices.on_each(each, self.mesh, WHOLE, WHOLE, WHOLE, WHOLE, SPLIT, results=WHOLE)
        return jnp.asarray(spread(state.ema, _in_state(networks, state), step, key, ids))

    def _gradient(
        self, name: str, networks: Networks, step: Array, key: Array, ids: Array
    ) -> tuple[Tree, Metrics]:
        """Computes the gradient of one device's groups, then averages once over the devices."""
        keys, ids = self._in_parts(key, ids)
        params = networks.auxiliaries.get(name, networks.student).params
        terms = (name == _STUDENT and self._stage.method.terms) or _WHOLE_LOSS

        @jax.jit
        def part(i: Array | int) -> tuple[Tree, Metrics]:
            given = params, name, networks, step, keys[i], ids[i]
            found = [jax.grad(self._loss, 1, has_aux=True)(term, *given) for term in terms.names]
            return [grads for grads, _ in found], found[0][1]

        if self.accumulate == 1:
            total = part(0)
        else:
            zero = optax.tree.zeros_like(jax.eval_shape(part, 0))
            total = jax.lax.fori_loop(
                0, len(ids), lambda i, so_far: optax.tree.add(so_far, part(i)), zero
            )
        grads, metrics = devices.mean_over(optax.tree.scale(1 / len(ids), total))
        return terms.combine(*grads), metrics

    def _descend(
        self, name: str, networks: Networks, optimizer: Tree, step: Array, key: Array, ids: Array
    ) -> tuple[Tree, Tree, Tree, Metrics]:
        """Returns one network's next parameters and optimiser state, its gradient and metrics."""
        specs, gradient = (WHOLE, WHOLE, WHOLE, SPLIT), functools.partial(self._gradient, name)
        spread = devices.on_each(gradient, self.mesh, *specs, results=WHOLE)
        grads, metrics = spread(networks, step, key, ids)
        params = networks.auxiliaries.get(name, networks.student).params
        updates, optimizer = self._optimizers[name].update(grads, optimizer, params)
        return optax.apply_updates(params, updates), optimizer, grads, metrics

    def _auxiliary(
        self, name: str, networks: Networks, own: Tree, step: Array, key: Array, ids: Array
    ) -> tuple[Tree, Metrics]:
        """Makes an auxiliary's updates of this step, each with fresh draws on the same rows."""

        def update(own: Tree, key: Array) -> tuple[Tree, Metrics]:
            bound = _with_params(networks, name, own["params"])
            params, optimizer, grads, metrics = self._descend(
                name, bound, own["optimizer"], step, key, ids
            )
            metrics = {**metrics, "grad_norm": optax.tree.norm(grads)}
            return {"params": params, "optimizer": optimizer}, metrics

        keys = jax.random.split(key, self._stage.auxiliaries[name].updates)
        # Within a loop, a CPU takes many times as long over a convolution's gradient.
        own, metrics = jax.lax.scan(update, own, keys, unroll=chips.on_cpu())
        return own, {f"{name}_{metric}": values.mean() for metric, values in metrics.items()}

    def _apply(
        self, state: State, networks: Networks, seed: Array, step: Array, ids: Array, stop: Array
    ) -> tuple[State, Metrics]:
        """Takes one step. `stop` has a flag for each device, so all processes stop together."""
        stage, key = self._stage, jax.random.fold_in(jax.random.key(seed), step)
        if state.teacher is not None:
            renews = step % (stage.steps // stage.rounds) == 0
            state = state._replace(teacher=optax.tree.where(renews, state.params, state.teacher))
        networks, auxiliaries = _in_state(networks, state), {}
        metrics: Metrics = {}
        for number, name in enumerate(stage.auxiliaries):
            own_key, own = jax.random.fold_in(key, _LAST_KEY - number), state.auxiliaries[name]
            auxiliaries[name], found = self._auxiliary(name, networks, own, step, own_key, ids)
            networks = _with_params(networks, name, auxiliaries[name]["params"])
            metrics |= found
        # During an auxiliary's head start, the student's learning rate is zero.
        params, optimizer, grads, found = self._descend(
            _STUDENT, networks, state.optimizer, step, key, ids
        )
        ema = optax.incremental_update(params, state.ema, 1 - ema_decay(stage, step))
        metrics |= {**found, "grad_norm": optax.tree.norm(grads)}
        prefixes = ("", *(f"{name}_" for name in auxiliaries))
        watched = (metrics[prefix + name] for prefix in prefixes for name in ("grad_norm", "loss"))
        finite = functools.reduce(operator.and_, map(jnp.isfinite, watched))
        following = State(params, ema, optimizer, auxiliaries, state.teacher)
        state = optax.tree.where(finite, following, state)
        return state, {**metrics, "finite": finite, "stop": stop.any()}
