"""From a run to tokens."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fixedpoint_flow import chips, devices, options
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.methods.base import TWO_STEPS, Sampler
from fixedpoint_flow.options import Json, Option, Samples
from fixedpoint_flow.runs import programs
from fixedpoint_flow.runs.run import Run

_MOST_TOKENS = 2**27


def _stored(run: Run) -> programs.Stored:
    return programs.open_stored(run.path, (run.metadata.code or {})["file"])


def sampler_options(run: Run) -> dict[str, Option]:
    """What `generate` takes for this run, but for `batch_size`."""
    return programs.options_of(run.sampler, run.model) if run.sampler else _stored(run).options


def control_of(run: Run) -> str:
    """The option that trades the run's entropy for likelihood; or empty."""
    return run.model.control if run.sampler else _stored(run).control


def diversity_of(run: Run) -> str:
    """The option that raises the entropy of the run's text; or empty."""
    return programs.diversity_of(run.sampler, run.model) if run.sampler else _stored(run).diversity


def diversities_of(run: Run) -> tuple[str, ...]:
    """`diversity_of`, after any option that is cheaper in gPPL and may fall short.

    Along a flow, more noise gives other words that fit. A decoder's rarity gives ones that do not.
    """
    usual, sampler = diversity_of(run), run.sampler
    if sampler and sampler.one_time and sampler.diversity and usual == "rarity":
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
        settings |= {k.removesuffix(TWO_STEPS): v for k, v in stored.items() if TWO_STEPS in k}
    settings = {k: _plain(v, known[k]) for k, v in (settings | given).items() if k in known}
    options.check_all("", settings, known)
    if run.sampler and run.sampler.by_token:
        if settings["num_steps"] not in (settings["length"], run.metadata.length):
            raise UserError("this run writes a token a step, so give length and not num_steps")
        settings["num_steps"] = settings["length"]
    return settings


def _sample(
    shared: Tree, indices: Array, *, sampler: Sampler, static: tuple[tuple[str, Hashable], ...]
) -> tuple[Array, Array]:
    key, model, numbers = shared
    keys = jax.vmap(lambda index: jax.random.fold_in(key, index))(indices)
    return programs.sample_ids(sampler, model, keys, dict(static) | numbers)


def _call(key: Array, run: Run, given: Json) -> tuple[Callable[..., Tree], Tree, Json]:
    """A function of the samples' numbers, with its arrays and its static settings."""
    settings = sampler_settings(run, **given)
    if run.sampler is None:
        stored = _stored(run)
        numbers = {name: np.float32(settings[name]) for name in stored.ranges}
        program = {"program": stored.program(settings), "num_steps": settings["num_steps"]}
        return programs.replay, (key, run.model, numbers), program
    # A zero stays static, so that what it turns off is left out of the program.
    numbers = {k: np.float32(v) for k, v in settings.items() if isinstance(v, float) and v}
    static = tuple(sorted(item for item in settings.items() if item[0] not in numbers))
    model = run.model.with_compute(dtype=chips.compute_dtype(run.metadata.precision))
    return _sample, (key, model, numbers), {"sampler": run.sampler, "static": static}


def trace_sampler(run: Run, mesh: Mesh, rows: int) -> jax.stages.Traced:
    """The program that writes `rows` samples on each device. The run's weights may be shapes."""
    function, shared, static = _call(jax.random.key(0), run, {})
    indices = jax.ShapeDtypeStruct((rows * mesh.size,), jnp.int32, sharding=devices.along(mesh, 0))
    return devices.over_rows(function, mesh, **static).trace(devices.copied(shared, mesh), indices)


def require_few_enough(num_samples: int, length: int) -> None:
    """Refuses more tokens than one call may hold."""
    if num_samples * length > _MOST_TOKENS:
        raise UserError(
            f"num_samples={num_samples} of length={length} is past the limit of "
            f"{_MOST_TOKENS:,} tokens; write them in parts, with other seeds"
        )


def sample_tokens(
    key: Array, run: Run, num_samples: int, *, batch_size: int | None = None, **given: object
) -> tuple[np.ndarray, np.ndarray]:
    """As `generate`, and also the network passes that each sample took, decoding included."""
    options.check("num_samples", _plain(num_samples, Option(int)), Samples)
    length = sampler_settings(run, **given)["length"]
    require_few_enough(num_samples, length)
    batch_size = batch_size or devices.rows_at_a_time(length)
    options.check("batch_size", _plain(batch_size, Option(int)), Samples)
    function, shared, static = _call(key, run, given)
    ids, passes = devices.map_rows(function, shared, np.arange(num_samples), batch_size, **static)
    vocabulary = run.constants["vocabulary"]
    if ids.min() < 0 or ids.max() >= len(vocabulary):
        fault = f"the id {ids.max()}, where the last is {len(vocabulary) - 1}"
        fault = "a state that is not finite" if ids.min() < 0 else fault
        settings = sampler_settings(run, **given)
        raise UserError(f"the sampler of {run.metadata.id} ended on {fault}, with {settings}")
    return vocabulary[ids], passes


def generate(
    key: Array,
    run: Run,
    num_samples: int,
    *,
    num_steps: int | None = None,
    guidance: float | None = None,
    **sampler_options: Tree,
) -> np.ndarray:
    """Writes `[num_samples, length]` tokens; `run.texts` turns them into text.

    Sample i depends on the key and on i alone. What is not given comes from the run's manifest.

    Args:
      key: a JAX random key.
      run: from `load_run` or `import_checkpoint`.
      num_samples: how many rows to write.
      num_steps: steps of flow time.
      guidance: ELF's weight. LangFlow and a posterior head take `temperature` instead.
      **sampler_options: `length`, `batch_size` in rows a device, and the options of the run's
        sampler. A flow map's is `renoise`. A flow's are `churn`, `warm_start`, `max_evals`,
        `solver` and `tol`, as in `sample_flow`, and `random_grid`. Both take `noise_factor`, which
        multiplies all their noise. An ELF that decodes by its table takes `rarity`. Both move the
        entropy.

    Raises:
      ValueError: for an option that the sampler lacks, or a value outside its range.
    """
    given = {"num_steps": num_steps, "guidance": guidance, **sampler_options}
    return sample_tokens(key, run, num_samples, **given)[0]
