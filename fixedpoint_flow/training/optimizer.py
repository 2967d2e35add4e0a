"""Muon for the matrices and Adam for the rest, as the paper trains."""

import collections
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from fixedpoint_flow.config.stage import AuxiliarySettings, Stage
from fixedpoint_flow.core import chips
from fixedpoint_flow.core.cpu_product import transposed
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.hardware import devices

_UNSCALED = ("['decoder']['kernel']", "['unembed_kernel']")
_QUINTIC, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5


def route(params: Tree) -> Tree:
    """Assigns each parameter to an optimiser.

    Args:
      params: a network's parameters.

    Returns:
      The same tree, with "muon" for each matrix and "adam" for the rest. An embedding table is a
      set of rows and no linear map, so it gets Adam.
    """
    return jax.tree.map_with_path(
        lambda path, p: "muon" if p.ndim == 2 and path[-1].key != "embedding" else "adam", params
    )


def _shared_out(function: Callable[[Array], Array], stack: Array, mesh: Mesh) -> Array:
    """Applies a function to a stack of matrices, so that no device repeats another's work."""
    count, share = len(stack), math.ceil(len(stack) / mesh.size)
    if count == 1 or mesh.size == 1:
        return function(stack)
    stack = jnp.pad(stack, [(0, share * mesh.size - count), (0, 0), (0, 0)])
    mine = jax.lax.dynamic_slice_in_dim(stack, share * jax.lax.axis_index(devices.AXIS), share)
    return jnp.asarray(jax.lax.all_gather(function(mine), devices.AXIS, tiled=True))


def _newton_schulz(matrices: list[Array], mesh: Mesh, dtype: DTypeLike) -> list[Array]:
    """Applies Muon's five Newton-Schulz steps in `dtype` to matrices of one shape."""
    stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=stacked)

    def steps(stack: Array) -> Array:
        # Zeros change nothing, and a GPU would otherwise pad each product to a multiple of 8.
        padded = jnp.pad(stack, [(0, 0), *((0, -n % 8) for n in stack.shape[1:])])
        result: Array = muon.update(padded, muon.init(padded))[0]
        return result[:, : stack.shape[1], : stack.shape[2]]

    return list(_shared_out(steps, jnp.stack(matrices, dtype=dtype), mesh)[: len(matrices)])


def _whitening(grams: Array) -> Array:
    """Computes the P for which `P X` is the result of Newton-Schulz, from a stack of `X Xᵀ`."""
    (a, b, c), eye = _QUINTIC, jnp.eye(grams.shape[-1], dtype=grams.dtype)
    factors = []
    for _ in range(_NEWTON_SCHULZ_STEPS):
        factors.append(a * eye + b * grams + c * (grams @ grams))
        grams = factors[-1] @ grams @ factors[-1]
    return functools.reduce(jnp.matmul, factors[::-1])


def by_gram(matrices: list[Array], mesh: Mesh) -> list[Array]:
    """Orthogonalises matrices X by Newton-Schulz steps on their small Gram matrices `X Xᵀ`.

    The steps are applied to X only once. That saves up to three quarters of the work on an oblong
    matrix, and lets matrices of different shapes share one stack. It needs true float32 products,
    so only a CPU uses it.

    Args:
      matrices: matrices whose shorter sides have the same length.
      mesh: the devices that share the work. With several, call this within `devices.on_each`.

    Returns:
      The result of Muon's Newton-Schulz steps on each matrix.
    """
    is_tall = [len(matrix) > matrix.shape[1] for matrix in matrices]
    scaled = [matrix / (jnp.linalg.norm(matrix) + 1e-8) for matrix in matrices]
    grams = [
        transposed(x) @ x if tall else x @ x.T for x, tall in zip(scaled, is_tall, strict=True)
    ]
    whitening = _shared_out(_whitening, jnp.stack(grams), mesh)
    return [x @ whitening[i].T if is_tall[i] else whitening[i] @ x for i, x in enumerate(scaled)]


def _orthogonalise(mesh: Mesh, dtype: DTypeLike) -> optax.GradientTransformation:
    """Builds Muon's orthogonalisation of each matrix, scaled by `sqrt(max(1, out / in))`."""

    @jax.named_call
    def orthogonalise(updates: Tree) -> Tree:
        named, structure = jax.tree.flatten_with_path(updates)
        alike = collections.defaultdict(list)
        for i, (_, matrix) in enumerate(named):
            alike[min(matrix.shape) if chips.on_cpu() else matrix.shape].append(i)
        results = {}
        for members in alike.values():
            given = [named[i][1] for i in members]
            found = by_gram(given, mesh) if chips.on_cpu() else _newton_schulz(given, mesh, dtype)
            for i, matrix in zip(members, found, strict=True):
                fan_in, fan_out = matrix.shape
                unscaled = jax.tree_util.keystr(named[i][0]) in _UNSCALED
                factor = 1 if unscaled else max(1, fan_out / fan_in) ** 0.5
                results[i] = factor * matrix.astype(jnp.float32)
        return jax.tree.unflatten(structure, [results[i] for i in range(len(named))])

    everywhere = devices.on_each(orthogonalise, mesh, devices.WHOLE, results=devices.WHOLE)
    return optax.stateless(lambda updates, params: everywhere(updates))


def schedule(stage: Stage, peak: float, updates: int = 1, wait: int = 0) -> optax.Schedule:
    """Builds a learning rate schedule: a linear warm-up, a plateau, and a linear decay.

    Args:
      stage: gives the number of steps, and the shares of them that warm up and decay.
      peak: the learning rate on the plateau.
      updates: how many updates this network makes in each step.
      wait: the number of first updates with a learning rate of zero. The warm-up begins after them.

    Returns:
      A function from the number of an update to its learning rate.
    """
    steps = stage.steps * updates
    warmup, decay = int(stage.warmup_share * steps), int(stage.decay_share * steps)

    def rate(step: ArrayLike) -> Array:
        moving = jnp.asarray(step) - wait
        rise = jnp.clip(moving / warmup, 0.0, 1.0) if warmup else moving >= 0
        fall = jnp.minimum((steps - step) / decay, 1.0) if decay else 1.0
        return jnp.asarray(peak * rise * fall)

    return rate


def ema_decay(stage: Stage, step: Array) -> Array | float:
    """Computes the decay of the parameters' moving average at one step.

    Args:
      stage: the stage's settings.
      step: the number of updates made so far.

    Returns:
      The share of the average that this update keeps.
    """
    return jnp.minimum(stage.ema, (1 + step) / (10 + step)) if stage.ema_warmup else stage.ema


def make_optimizer(
    stage: Stage, mesh: Mesh, dtype: DTypeLike, auxiliary: AuxiliarySettings | None = None
) -> optax.GradientTransformation:
    """Builds a network's optimiser, which clips the gradient and then applies Muon or Adam.

    Args:
      stage: the stage's settings.
      mesh: the devices that train.
      dtype: the precision of Muon's Newton-Schulz steps on an accelerator. The optimiser's state is
        always float32.
      auxiliary: the settings of an auxiliary network; None for the student.

    Returns:
      The optimiser.
    """
    rates, updates = auxiliary or stage, auxiliary.updates if auxiliary else 1
    wait = 0 if auxiliary else stage.head_start
    muon = optax.chain(
        optax.trace(0.95, nesterov=True),
        _orthogonalise(mesh, dtype),
        optax.scale_by_learning_rate(schedule(stage, rates.muon_rate, updates, wait)),
    )
    adam = optax.adam(schedule(stage, rates.adam_rate, updates, wait), b1=0.9, b2=stage.adam_b2)
    return optax.chain(
        optax.clip_by_global_norm(stage.clip_norm),
        adam if stage.optimizer == "adam" else optax.partition({"muon": muon, "adam": adam}, route),
    )
