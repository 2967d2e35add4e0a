"""A sampler as a pure function, and as a program stored with a run that has its author's code."""

import dataclasses
import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow import chips, files
from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.types import Array, Cond, Tree
from fixedpoint_flow.errors import UserError, brief
from fixedpoint_flow.methods import registry
from fixedpoint_flow.methods.base import CONTROLS, Sampler
from fixedpoint_flow.models.absent import needs
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.options import Count, Json, Option, Range

FOLDER, _INDEX, _ANY = "sampler", "options.json", "any"
_PLATFORMS = ("cpu", "cuda", "tpu")
_log = logging.getLogger(__name__)


def options_of(sampler: Sampler, model: Model) -> dict[str, Option]:
    """All that can be set when this sampler runs this model."""
    control = {name: CONTROLS[name] for name in model.controls}
    return {"length": Option(Count), **control, **sampler.options}


def diversity_of(sampler: Sampler, model: Model) -> str:
    """The option that raises the entropy: the model's own, else the sampler's; or empty."""
    return next(
        (name for name in ("rarity", "temperature") if name in model.controls), sampler.diversity
    )


def sample_ids(
    sampler: Sampler, model: Model, keys: Array, settings: Json, prompts: Cond = None
) -> tuple[Array, Array]:
    """A text for each key, as the model's ids; and the passes that each took, decoding included."""
    length = settings["length"]
    cond = {name: jnp.full(1, settings[name], jnp.float32) for name in model.controls} or None
    given = {name: settings[name] for name in sampler.options if name in settings}

    def one(key: Array, prompt: Cond) -> tuple[Array, Array]:
        own = pinning.with_prompt(cond, jax.tree.map(lambda a: a[None], prompt))
        sample = sampler.sample(key, model, length, own, **given)
        if not hasattr(sample, "num_evals") or jnp.shape(sample.x)[:2] != (1, length):
            raise ValueError("a sampler returns Sample(x, num_evals), with x of [1, length, ...]")
        return sample.x[0], jnp.ravel(sample.num_evals)[0]

    x, passes = jax.vmap(one)(keys, prompts)
    x = pinning.pin(x, prompts)
    passes *= 2 if prompts and model.prompt_guidance != 1 else 1
    ids, axes = model.likeliest(x, cond), tuple(range(1, x.ndim))
    if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError("a sampler of tokens returns whole-number ids [1, length]")
    # An argmax over NaN is 0, which would pass for a token.
    return jnp.where(jnp.isfinite(x).all(axes)[:, None], ids, -1), passes + model.decoder_passes


def _export(sampler: Sampler, model: Model, settings: Json, steps: Tree) -> bytes:
    """One text, with the weights and the options that are floats as arguments."""
    numbers = {k: np.float32(v) for k, v in settings.items() if isinstance(v, float)}
    leaves, structure = jax.tree.flatten(model)

    def program(key: Array, leaves: Tree, numbers: Tree, steps: Array) -> tuple[Array, Array]:
        keys = jax.random.wrap_key_data(key)[None]
        given = {**settings, **numbers, "num_steps": steps.shape[0]}
        return sample_ids(sampler, jax.tree.unflatten(structure, leaves), keys, given)

    key, count = np.zeros(2, np.uint32), jax.ShapeDtypeStruct((steps,), jnp.int32)
    with chips.assume(chips.Chip("cpu")):  # Its forms of the layers run on every platform.
        export = jax.export.export(jax.jit(program), platforms=_PLATFORMS)
        return bytes(export(key, leaves, numbers, count).serialize())


def store(folder: Path, sampler: Sampler, model: Model, settings: Json, steps: set[int]) -> None:
    """Stores the sampler for any count of steps or, if its code must know the count, for `steps`.

    The model's weights may be shapes. A sampler that cannot be exported leaves a warning, and
    one that has been edited replaces the old.
    """
    source, old = registry.sampler_stamp(sampler), folder / FOLDER / _INDEX
    if old.is_file() and open_stored(folder, "").source == source:
        return
    programs: dict[str, bytes] = {}
    for counts in ({_ANY: jax.export.symbolic_shape("steps")[0]}, {str(n): n for n in steps}):
        try:
            programs = {name: _export(sampler, model, settings, n) for name, n in counts.items()}
            break
        except Exception as error:  # A user's code can raise anything.
            problem = brief(error)
    else:
        _log.warning("the sampler cannot be stored, so sampling will need its file: %s", problem)
        shutil.rmtree(folder / FOLDER, ignore_errors=True)
        return
    known = options_of(sampler, model)
    numbers = {k: known[k].limits or Range() for k, v in settings.items() if isinstance(v, float)}
    index = {
        "source": source,
        "control": model.control,
        "diversity": diversity_of(sampler, model),
        "settings": settings,
        "ranges": {name: dataclasses.astuple(limits) for name, limits in numbers.items()},
    }
    with files.staged(folder / FOLDER) as draft:
        draft.mkdir()
        (draft / _INDEX).write_text(json.dumps(index), encoding="utf-8")
        for name, program in programs.items():
            (draft / f"{name}.bin").write_bytes(program)
        shutil.rmtree(folder / FOLDER, ignore_errors=True)


class Stored(NamedTuple):
    """A stored sampler. `settings` are those it was exported with, and `ranges` can change."""

    folder: Path
    remedy: str
    source: str
    control: str
    diversity: str
    settings: Json
    ranges: Mapping[str, list[float]]

    @property
    def options(self) -> dict[str, Option]:
        """As `options_of`."""
        fixed = {name: Option(type(value), value) for name, value in self.settings.items()}
        free = {
            name: Option(Annotated[float, Range(*limits)], self.settings[name])  # type: ignore[arg-type]
            for name, limits in self.ranges.items()
        }
        return fixed | free | {"num_steps": Option(Count, self.settings["num_steps"])}

    def program(self, settings: Json) -> bytes:
        """The program for these settings, if there is one."""
        for name in set(settings) - {*self.ranges, "num_steps"}:
            if json.dumps(settings[name], default=repr) != json.dumps(self.settings[name]):
                raise UserError(f"the stored sampler cannot change {name}: {self.remedy}")
        stored = {file.stem: file for file in self.folder.iterdir() if file.suffix == ".bin"}
        if file := stored.get(_ANY) or stored.get(str(settings["num_steps"])):
            return file.read_bytes()
        counts = ", ".join(sorted(stored, key=int))
        raise UserError(
            f"the sampler is stored for num_steps of {counts}; for others {self.remedy}"
        )


def open_stored(run: Path | None, file: str) -> Stored:
    """The sampler stored in a run's folder. `file` is where its code was."""
    if run is None or not (run / FOLDER / _INDEX).is_file():
        raise UserError(f"this run samples by code of its own: {needs(file)}")
    return Stored(run / FOLDER, needs(file), **files.read_json(run / FOLDER / _INDEX))


def replay(shared: Tree, indices: Array, *, program: bytes, num_steps: int) -> tuple[Array, Array]:
    """As `sample_ids`, by a stored program, one text after another."""
    key, model, numbers = shared
    exported, steps = jax.export.deserialize(bytearray(program)), jnp.zeros(num_steps, jnp.int32)

    def one(index: Array) -> tuple[Array, Array]:
        own = jax.random.key_data(jax.random.fold_in(key, index))
        ids, passes = exported.call(own, jax.tree.leaves(model), numbers, steps)
        return ids[0], passes[0]

    texts: tuple[Array, Array] = jax.lax.map(one, indices)
    return texts
