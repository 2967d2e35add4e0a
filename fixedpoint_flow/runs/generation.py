"""From a run to tokens."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.hardware import chips, devices
from fixedpoint_flow.methods.base import FREQUENCY_PENALTY, PROMPT_GUIDANCE, TWO_STEPS, Sampler
from fixedpoint_flow.models.absent import needs
from fixedpoint_flow.models.elf import PosteriorModel
from fixedpoint_flow.runs import fingerprints, own_source, prompting, samplers
from fixedpoint_flow.runs.prompting import Canvas, Texts
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import files, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, Option, Samples

_MOST_TOKENS, _MOST_DRAWS = 2**27, 8
_log = logging.getLogger(__name__)


def sampler_of(run: Run) -> Sampler:
    """The run's sampler. Raises a `UserError` if that needs its author's code."""
    if run.sampler is None:
        file = (run.metadata.code or {})["file"]
        raise UserError(f"{run.metadata.id} samples by code of its own: {needs(file)}")
    return run.sampler


def _takes_penalty(run: Run) -> bool:
    known = run.metadata
    return isinstance(run.model, PosteriorModel) and not (known.teacher or known.code)


def sampler_options(run: Run) -> dict[str, Option]:
    """What `generate` takes for this run, but for `batch_size`."""
    known = samplers.options_of(sampler_of(run), run.model)
    if (run.metadata.prompts or {}).get("drop") and not run.metadata.teacher:
        known |= PROMPT_GUIDANCE
    if not run.model.has_random_grid:
        known.pop("random_grid", None)
    if _takes_penalty(run):
        known |= FREQUENCY_PENALTY
    return known


def diversities_of(run: Run) -> tuple[str, ...]:
    """The options that raise the entropy of the run's text, the cheapest in gPPL first.

    Along a flow, more noise gives other words that fit. A decoder's rarity gives ones that do not.
    """
    sampler = sampler_of(run)
    usual = samplers.diversity_of(sampler, run.model)
    if sampler.one_time and sampler.diversity and usual == "rarity":
        return sampler.diversity, usual
    return (usual,)


def _plain(value: object, option: Option) -> object:
    """A Python value that can be hashed. A whole number becomes a float where the option is one."""
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.size == 1:
        value = value.item()
    if option.type is float and isinstance(value, int):
        return float(value)
    return tuple(value) if isinstance(value, list) else value


def sampler_settings(run: Run, **given: object) -> Json:
    """The sampler's defaults, then the run's stored settings, then those `given` and not None."""
    given = {name: value for name, value in given.items() if value is not None}
    known, stored = sampler_options(run), {**run.metadata.sample, "length": run.metadata.length}
    if unknown := sorted(set(given) - set(known)):
        raise UserError(f"{unknown[0]} does not apply to this run, which takes {', '.join(known)}")
    settings = options.defaults(known) | stored
    if (settings | given)["num_steps"] == 2:
        special = {k: v for k, v in stored.items() if k.endswith(TWO_STEPS) and v is not None}
        settings |= {name.removesuffix(TWO_STEPS): value for name, value in special.items()}
    settings = {k: _plain(v, known[k]) for k, v in (settings | given).items() if k in known}
    options.check_all("", settings, known)
    if run.sampler and run.sampler.by_token:
        if settings["num_steps"] not in (settings["length"], run.metadata.length):
            raise UserError("this run writes a token a step, so give length and not num_steps")
        settings["num_steps"] = settings["length"]
    return settings


def _sample(
    shared: Tree, rows: Tree, *, sampler: Sampler, static: tuple[tuple[str, Hashable], ...]
) -> tuple[Array, Array]:
    """`rows` are the samples' numbers; or those and their prompts."""
    key, model, numbers = shared
    indices, prompts = rows if isinstance(rows, tuple) else (rows, None)
    keys = jax.vmap(lambda index: jax.random.fold_in(key, index))(indices)
    return samplers.sample_ids(sampler, model, keys, dict(static) | numbers, prompts)


def _call(key: Array, run: Run, given: Json) -> tuple[Callable[..., Tree], Tree, Json]:
    """A function of the samples' numbers, with its arrays and its static settings."""
    settings = sampler_settings(run, **given)
    model = run.model.replace(prompt_guidance=settings.pop("prompt_guidance", 1.0))
    if _takes_penalty(run):
        model = model.replace(frequency_penalty=settings.pop("frequency_penalty"))
    # A zero stays static, so that what it turns off is left out of the program.
    numbers = {k: np.float32(v) for k, v in settings.items() if isinstance(v, float) and v}
    static = tuple(sorted(item for item in settings.items() if item[0] not in numbers))
    model = model.with_compute(dtype=chips.compute_dtype(run.metadata.precision))
    return _sample, (key, model, numbers), {"sampler": run.sampler, "static": static}


def trace_sampler(run: Run, mesh: Mesh, rows: int, **given: object) -> jax.stages.Traced:
    """The program that writes `rows` samples on each device. The run's weights may be shapes."""
    function, shared, static = _call(jax.random.key(0), run, given)
    indices = jax.ShapeDtypeStruct((rows * mesh.size,), jnp.int32, sharding=devices.along(mesh, 0))
    return devices.over_rows(function, mesh, **static).trace(devices.copied(shared, mesh), indices)


def sampler_fingerprint(run: Run, **given: object) -> str:
    """A hash of the program that samples with these options. Any edit to that code changes it."""
    with chips.assume(fingerprints.ANY_CHIP):
        mesh = devices.make_mesh(jax.local_devices()[:1])
        traced = trace_sampler(run, mesh, 1, **given)
    if run.metadata.code and fingerprints.calls_python(traced):
        source = own_source.collect({"method": run.method, "family": run.model.family})
        return files.fingerprint([fingerprints.of_program(traced), source.fingerprint])
    return fingerprints.of_program(traced)


def require_few_enough(num_samples: int, length: int) -> None:
    """Refuses more tokens than one call may hold."""
    if num_samples * length > _MOST_TOKENS:
        raise UserError(
            f"num_samples={num_samples} of length={length} is past the limit of "
            f"{_MOST_TOKENS:,} tokens; write them in parts, with other seeds"
        )


@dataclasses.dataclass(frozen=True)
class _Writer:
    """Writes rows of the model's ids, and counts the passes of each. `numbers` seed the rows."""

    run: Run
    batch_size: int | None
    given: Json
    numbers: np.ndarray

    def rows(self, key: Array, rows: Tree, length: int) -> tuple[np.ndarray, np.ndarray]:
        run, size = self.run, self.batch_size or devices.rows_at_a_time(length)
        function, shared, static = _call(key, run, self.given | {"length": length})
        ids, passes = devices.map_rows(function, shared, rows, size, **static)
        if ids.min() < 0 or ids.max() > (last := len(run.constants["vocabulary"]) - 1):
            fault = "a state that is not finite"
            fault = fault if ids.min() < 0 else f"the id {ids.max()}, where the last is {last}"
            settings = sampler_settings(run, **self.given)
            raise UserError(f"the sampler of {run.metadata.id} ended on {fault}, with {settings}")
        return ids, passes

    def around(self, key: Array, canvas: Canvas) -> tuple[np.ndarray, np.ndarray]:
        """The model is given nothing of the ids that are not known, and the others are copied."""
        clean = ids = np.where(canvas.known, canvas.ids, 0)
        if self.run.model.inner_latents != "none":
            clean = self.run.latents(ids)
        prompts = pinning.prompt_of(jnp.asarray(clean), jnp.asarray(canvas.known))
        rows = self.numbers, jax.device_get(prompts)
        found, passes = self.rows(key, rows, ids.shape[1])
        return np.where(canvas.known, ids, found), passes

    def onwards(self, key: Array, canvas: Canvas) -> tuple[np.ndarray, np.ndarray]:
        """A text longer than a row. Each further row starts with half a row of what is written."""
        edge, (count, length) = prompting.edge_of(self.run), canvas.ids.shape
        ids, known = (a[:, edge : length - edge].copy() for a in canvas)
        width, sides = self.run.metadata.length - 2 * edge, [(0, 0), (edge, edge)]
        end, total = edge and prompting.end_of(self.run), np.zeros(count, int)
        for turn in itertools.count():
            if (is_done := known.all(axis=1)).all():
                break
            start = np.clip(known.argmin(axis=1) - width // 2, 0, known.shape[1] - width)
            at = np.arange(count)[:, None], start[:, None] + np.arange(width)
            row = Canvas(
                np.pad(ids[at], sides, constant_values=end), np.pad(known[at], sides, "edge")
            )
            found, passes = self.around(jax.random.fold_in(key, turn), row)
            ids[at], known[at] = found[:, edge : edge + width], True
            total += passes * ~is_done
        return np.pad(ids, sides, constant_values=end), total


def fill(
    key: Array, run: Run, canvas: Canvas, *, batch_size: int | None = None, **given: object
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of rows whose unknown positions the run has written, and each one's passes."""
    return _fill(key, _Writer(run, batch_size, given, np.arange(len(canvas.ids))), canvas)


def _fill(key: Array, writer: _Writer, canvas: Canvas) -> tuple[np.ndarray, np.ndarray]:
    run, masks = writer.run, prompting.masks_of(writer.run)
    if canvas.ids.shape[1] > run.metadata.length and "prefix" in masks:
        ids, passes = writer.onwards(key, canvas)
    else:
        ids, passes = writer.around(key, canvas)
    if "source" in masks:  # A target stops at its first end-of-text.
        end = prompting.end_of(run)
        ids = np.where(np.cumsum((ids == end) & ~canvas.known, axis=1), end, ids)
    return run.constants["vocabulary"][ids], passes


def _after_prompts(
    key: Array, writer: _Writer, prompts: Sequence[str], suffixes: Sequence[str], length: int
) -> tuple[np.ndarray, np.ndarray]:
    """A text that runs on in its prompt's last word is drawn again, which keeps the model's law."""
    run, typed = writer.run, list(zip(prompts, suffixes, strict=True))
    ends = {pair: prompting.known_ends(run, *pair) for pair in dict.fromkeys(typed)}
    if lost := "".join(dict.fromkeys("".join(own.lost for own in ends.values()))):
        _log.warning(
            "the run has no token for any of %r, so it reads its prompts without them", lost[:60]
        )
    seen = whole = [ends[pair] for pair in typed]
    if writer.given.get("length") is None:
        seen = [prompting.within_a_row(run, own) for own in whole]
    require_few_enough(
        len(typed), length + max(len(e.before) + len(e.after) for e in whole) * (seen != whole)
    )
    canvas, size = (
        prompting.lay_out(run, seen, length),
        writer.batch_size or devices.rows_at_a_time(length),
    )
    tokens, passes = _fill(key, writer, canvas)
    for attempt in range(1, _MOST_DRAWS):
        first = (int(row[len(own.before)]) for row, own in zip(tokens, seen, strict=True))
        again = np.flatnonzero(
            list(map(functools.partial(prompting.is_glued, run), prompts, first))
        )
        if not len(again):
            break
        # Whole batches of the size that was compiled.
        rows = np.resize(again, min(len(typed), -(-len(again) // size) * size))
        fresh = dataclasses.replace(writer, numbers=attempt * options.MOST_SAMPLES + rows)
        found, more = _fill(key, fresh, Canvas(canvas.ids[rows], canvas.known[rows]))
        tokens[again], passes[again] = found[: len(again)], passes[again] + more[: len(again)]
    return prompting.restored(run, tokens, whole, seen), passes


def sample_tokens(
    key: Array,
    run: Run,
    num_samples: int,
    *,
    batch_size: int | None = None,
    prompt: Texts = "",
    suffix: Texts = "",
    **given: object,
) -> tuple[np.ndarray, np.ndarray]:
    """As `generate`, and also the network passes that each sample took, decoding included."""
    options.check("num_samples", _plain(num_samples, Option(int)), Samples)
    length, masks = sampler_settings(run, **given)["length"], prompting.masks_of(run)
    require_few_enough(num_samples, length)
    options.check("batch_size", _plain(batch_size or 1, Option(int)), Samples)
    prompts = prompting.each_of(prompt, num_samples, "prompt")
    suffixes = prompting.each_of(suffix, num_samples, "suffix")
    is_long = length > run.metadata.length and "prefix" in masks
    writer = _Writer(run, batch_size, given, np.arange(num_samples))
    if any(prompts) or any(suffixes) or is_long or "source" in masks:
        return _after_prompts(key, writer, prompts, suffixes, length)
    ids, passes = writer.rows(key, writer.numbers, length)
    return run.constants["vocabulary"][ids], passes


def generate(
    key: Array,
    run: Run,
    num_samples: int,
    *,
    num_steps: int | None = None,
    guidance: float | None = None,
    prompt: Texts = "",
    suffix: Texts = "",
    **sampler_options: Tree,
) -> np.ndarray:
    """Writes `[num_samples, length]` tokens; `run.texts` turns them into text.

    Sample i depends on the key and on i alone. What is not given comes from the run's manifest.
    Without a `length`, a prompt that fills a row makes the rows longer, and end-of-text pads them.

    Args:
      key: a JAX random key.
      run: from `load_run` or `import_checkpoint`.
      num_samples: how many rows to write.
      num_steps: steps of flow time.
      guidance: ELF's weight. LangFlow and a posterior head take `temperature` instead.
      prompt: text to start with, or the source of a pair; or a list, with one for each sample.
      suffix: the same, to end with.
      **sampler_options: `length`, `batch_size` in rows a device, and the options of the run's
        sampler. A flow map's is `renoise`. A flow's are `churn`, `warm_start`, `max_evals`,
        `solver` and `tol`, as in `sample_flow`, and `random_grid`. Both take `noise_factor`, which
        multiplies all their noise. That moves the entropy, as does the `rarity` of an ELF that
        decodes by its table.

    Raises:
      ValueError: for an option that the sampler lacks, a value outside its range, or a prompt
        that the run cannot take.
    """
    given = {"num_steps": num_steps, "guidance": guidance, **sampler_options}
    return sample_tokens(key, run, num_samples, prompt=prompt, suffix=suffix, **given)[0]
