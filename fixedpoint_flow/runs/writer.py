"""Running a sampler over many rows, on all devices."""

import itertools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fixedpoint_flow.core import chips, pinning
from fixedpoint_flow.core.types import Array, Cond, Tree
from fixedpoint_flow.hardware import devices
from fixedpoint_flow.methods import confidence
from fixedpoint_flow.methods.base import BY_SCORE, SELECTION, Sampler
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.runs import fingerprints, own_source
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.runs.sampler_settings import controls_in, sampler_of, sampler_settings
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.prompting import Canvas

Written = tuple[np.ndarray, np.ndarray]
"""Rows `[N, L]`, and the network passes that each took `[N]`, decoding included."""

_FIRST_DRAW = 2**30  # Past every number that a sample's own key is made from.


def best_of(key: Array, count: int, draw: Callable[[Array], tuple[Written, np.ndarray]]) -> Written:
    """Keeps the best of several samples for each row, and counts the passes of them all.

    Args:
      key: a JAX random key. The first draw gets it as it is, and wins a tie.
      count: the number of draws.
      draw: given a key, returns samples and a merit for each, `[N]`.

    Returns:
      The samples of the highest merit.
    """
    (rows, passes), merit = draw(key)
    for number in range(1, count):
        (others, more), rival = draw(jax.random.fold_in(key, _FIRST_DRAW + number))
        rows, passes = np.where((rival > merit)[:, None], others, rows), passes + more
        merit = np.maximum(merit, rival)
    return rows, passes


def _rate_batch(
    shared: tuple[Array, Model, Cond], rows: tuple[Array, Json, Cond], *, sampler: Sampler
) -> Array:
    """Computes the model's confidence in each row, under noise that its number decides."""
    (key, model, controls), rate = shared, sampler.confidence or confidence.of_latents

    def rate_one(number: Array, batch: Json, prompt: Cond) -> Array:
        batch, prompt = jax.tree.map(lambda a: a[None], (batch, prompt))
        cond = pinning.with_prompt(controls, prompt)
        return rate(jax.random.fold_in(key, number), model, batch, cond)[0]

    return jax.vmap(rate_one)(*rows)


def _sample_batch(
    shared: tuple[Array, Model, Json],
    rows: tuple[Array, Cond],
    *,
    sampler: Sampler,
    controls: tuple[str, ...],
    static: tuple[tuple[str, Hashable], ...],
) -> tuple[Array, Array]:
    """Samples each row from its number and prompt, and returns the ids and the network passes."""
    (key, model, numeric), (numbers, prompts) = shared, rows
    settings: Json = dict(static) | numeric
    length = settings["length"]
    cond = {name: jnp.full(1, settings[name], jnp.float32) for name in controls} or None
    if pinning.END in settings:
        cond = {**(cond or {}), pinning.END: jnp.full(1, settings[pinning.END])}
    keywords = {name: settings[name] for name in sampler.options if name in settings}

    def sample_one(number: Array, prompt: Cond) -> tuple[Array, Array]:
        own = pinning.with_prompt(cond, jax.tree.map(lambda a: a[None], prompt))
        sample = sampler.sample(jax.random.fold_in(key, number), model, length, own, **keywords)
        if not hasattr(sample, "num_evals") or jnp.shape(sample.x)[:2] != (1, length):
            raise ValueError("a sampler returns Sample(x, num_evals), with x of [1, length, ...]")
        return sample.x[0], jnp.ravel(sample.num_evals)[0]

    x, passes = jax.vmap(sample_one)(numbers, prompts)
    x = pinning.pin(x, prompts)
    passes *= 2 if prompts and pinning.PROMPT_GUIDANCE in controls else 1
    ids = model.likeliest(x, cond)
    if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError("a sampler of tokens returns whole-number ids [1, length]")
    # An argmax over NaN is 0, which would pass for a token.
    is_finite = jnp.isfinite(x).all(tuple(range(1, x.ndim)))
    return jnp.where(is_finite[:, None], ids, -1), passes + model.head.decoder_passes


class Writer:
    """A run with the settings of its sampler.

    Attributes:
      run: the run.
      settings: the value of every option, from `sampler_settings`.
    """

    def __init__(self, run: Run, batch_size: int | None = None, **given: object):
        """Resolves the sampler's settings.

        Args:
          run: the run to sample from.
          batch_size: the rows to write at a time on each device, or None to choose by the device.
          **given: `length`, and the options of the run's sampler.
        """
        self.run, self._batch_size = run, batch_size
        self.settings = sampler_settings(run, **given)

    def batch_size(self, length: int) -> int:
        """Chooses how many rows each device writes at a time.

        Args:
          length: the length of the rows.

        Returns:
          The batch size that was given, or one that suits the device.
        """
        return self._batch_size or devices.rows_at_a_time(length)

    def _arguments(self, key: Array, length: int) -> tuple[Tree, Json]:
        """Splits the arguments of `_sample_batch` into arrays and static ones."""
        run, sampler = self.run, sampler_of(self.run)
        settings = {k: v for k, v in self.settings.items() if k not in SELECTION} | {
            "length": length
        }
        if sampler.by_token:
            settings["num_steps"] = length
        # A zero stays static, so that what it turns off is left out of the program.
        floats = {k: np.float32(v) for k, v in settings.items() if isinstance(v, float) and v}
        static = tuple(sorted(item for item in settings.items() if item[0] not in floats))
        model = run.model.with_compute(dtype=chips.compute_dtype(run.metadata.precision))
        fixed = {"sampler": sampler, "controls": controls_in(run, settings), "static": static}
        return (key, model, floats), fixed

    def static(self) -> Hashable:
        """Returns the settings that are compiled into the program, which leaves out most floats."""
        return tuple(self._arguments(jax.random.key(0), self.settings["length"])[1].items())

    def trace(self, mesh: Mesh, rows: int) -> jax.stages.Traced:
        """Traces the sampler without running it. The run's parameters may be shapes.

        Args:
          mesh: the devices.
          rows: the number of samples on each device.

        Returns:
          The traced program.
        """
        shared, static = self._arguments(jax.random.key(0), self.settings["length"])
        split = devices.along(mesh, 0)
        numbers = jax.ShapeDtypeStruct((rows * mesh.size,), jnp.int32, sharding=split)
        program = devices.over_rows(_sample_batch, mesh, **static)
        return program.trace(devices.copied(shared, mesh), (numbers, None))

    def fingerprint(self) -> str:
        """Returns a hash of the program that samples. Any edit to that code changes it."""
        with chips.assume(fingerprints.ANY_CHIP):
            traced = self.trace(devices.make_mesh(jax.local_devices()[:1]), 1)
        run = self.run
        if not ((run.metadata.code or run.own_sampler) and fingerprints.calls_python(traced)):
            return fingerprints.of_program(traced)
        parts = dict(method=run.method, family=run.model.family, sampler=sampler_of(run).sample)
        source = own_source.collect(parts)
        return files.fingerprint([fingerprints.of_program(traced), source.fingerprint])

    def write(self, key: Array, numbers: np.ndarray, length: int, prompts: Cond = None) -> Written:
        """Writes rows.

        Args:
          key: a JAX random key.
          numbers: a number for each row `[N]`, which with the key decides its noise.
          length: L, the length of the rows.
          prompts: the rows' `known` and `prompt`, if they have any.

        Returns:
          The model's ids `[N, L]`, and each row's passes. Under `best_of`, each row is the draw of
          which the model is surest, and rating a draw takes one more pass.
        """
        count = self.settings["best_of"] or 1
        if count == 1 or self.settings["choose_by"] == BY_SCORE:
            return self._write_once(key, numbers, length, prompts)
        run, sampler, size = self.run, sampler_of(self.run), self.batch_size(length)
        model = run.model.with_compute(dtype=chips.compute_dtype(run.metadata.precision))
        controls = jax.tree.map(lambda value: np.full(1, value), run.usual_cond) or None
        shared = jax.random.fold_in(key, _FIRST_DRAW), model, controls
        known = np.asarray(prompts[pinning.KNOWN]) if prompts else None

        def draw(key: Array) -> tuple[Written, np.ndarray]:
            ids, passes = self._write_once(key, numbers, length, prompts)
            batch = {"tokens": ids}
            if model.has_latents:
                batch["x1"] = run.latents(ids, known)
            rows = numbers, batch, prompts
            return (ids, passes + 1), devices.map_rows(
                _rate_batch, shared, rows, size, sampler=sampler
            )

        return best_of(key, count, draw)

    def _write_once(self, key: Array, numbers: np.ndarray, length: int, prompts: Cond) -> Written:
        (key, model, numeric), static = self._arguments(key, length)
        if sampler_of(self.run).by_token and (end := self.run.prompting.end) is not None:
            numeric[pinning.END] = np.int32(end)
        shared, size = (key, model, numeric), self.batch_size(length)
        ids, passes = devices.map_rows(_sample_batch, shared, (numbers, prompts), size, **static)
        if ids.min() < 0 or ids.max() > (last := len(self.run.vocabulary.tokens) - 1):
            fault = "a state that is not finite"
            fault = fault if ids.min() < 0 else f"the id {ids.max()}, where the last is {last}"
            raise UserError(
                f"the sampler of {self.run.metadata.id} ended on {fault}, with {self.settings}"
            )
        return ids, passes

    def _around(self, key: Array, numbers: np.ndarray, canvas: Canvas) -> Written:
        """Samples the unknown positions of rows, with their ids hidden, and copies the rest."""
        ids = np.where(canvas.known, canvas.ids, 0)
        clean = self.run.latents(ids, canvas.known) if self.run.model.has_latents else ids
        prompts = pinning.prompt_of(jnp.asarray(clean), jnp.asarray(canvas.known))
        found, passes = self.write(key, numbers, ids.shape[1], jax.device_get(prompts))
        return np.where(canvas.known, ids, found), passes

    def _onwards(self, key: Array, numbers: np.ndarray, canvas: Canvas) -> Written:
        """Writes a text longer than a row. Each further row starts with half a row of the last."""
        ends, (count, length) = self.run.prompting.edge, canvas.ids.shape
        edge, end = len(ends), next(iter(ends), 0)
        ids, known = (a[:, edge : length - edge].copy() for a in canvas)
        width, sides = self.run.metadata.length - 2 * edge, [(0, 0), (edge, edge)]
        total = np.zeros(count, int)
        for turn in itertools.count():
            if (is_done := known.all(axis=1)).all():
                break
            start = np.clip(known.argmin(axis=1) - width // 2, 0, known.shape[1] - width)
            at = np.arange(count)[:, None], start[:, None] + np.arange(width)
            row = Canvas(
                np.pad(ids[at], sides, constant_values=end), np.pad(known[at], sides, "edge")
            )
            found, passes = self._around(jax.random.fold_in(key, turn), numbers, row)
            ids[at], known[at] = found[:, edge : edge + width], True
            total += passes * ~is_done
        return np.pad(ids, sides, constant_values=end), total

    def writes_in_parts(self, length: int) -> bool:
        """Tells whether a text is written as several overlapping rows.

        Args:
          length: the length of the text.

        Returns:
          True if it is longer than the run's rows, and the run can continue a prefix.
        """
        run = self.run
        return length > run.metadata.length and "prefix" in run.masks and run.prompting.can_lengthen

    def fill(self, key: Array, canvas: Canvas, numbers: np.ndarray | None = None) -> Written:
        """Completes rows that are partly known.

        Args:
          key: a JAX random key.
          canvas: the rows `[N, L]`, and their mask.
          numbers: as for `write`; by default 0 to N - 1.

        Returns:
          The tokenizer's tokens `[N, L]`, and each row's passes.
        """
        numbers = np.arange(len(canvas.ids)) if numbers is None else numbers
        complete = self._onwards if self.writes_in_parts(canvas.ids.shape[1]) else self._around
        ids, passes = complete(key, numbers, canvas)
        return self.run.vocabulary.tokens[self.run.prompting.finished(ids, canvas.known)], passes
