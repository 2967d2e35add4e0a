"""`--mode=check`: do the kernels, updates, samplers and checkpoints work on these devices?"""

import functools
import importlib.metadata
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow import presets
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.core import chips
from fixedpoint_flow.core.precision import dot
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.data import markov
from fixedpoint_flow.hardware import devices, runtime, xla
from fixedpoint_flow.methods.registry import METHODS, find
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.models.tokens import TokenModel
from fixedpoint_flow.networks import attention, gpt2, untrained
from fixedpoint_flow.presets.stages import FIRST_TEACHER, MAIN_STUDENT, with_teachers
from fixedpoint_flow.runs import checkpoints, generation, manifest
from fixedpoint_flow.support import files, notices
from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.training import progress
from fixedpoint_flow.training.pipeline import Pipeline

# Long enough for the fused kernels of accelerators.
_LENGTH, _STEPS = 128, 40
_POSTERIOR = {"decoder": "posterior"}
_TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}
_BACKENDS = ("jaxlib", "jax-cuda", "jax_cuda", "libtpu", "nvidia-cudnn", "nvidia_cudnn")


class Check(NamedTuple):
    """One line of the report.

    Attributes:
      name: what is checked.
      error: what the error is measured against, in words.
      limit: the largest error that passes.
      measure: computes the error.
    """

    name: str
    error: str
    limit: float
    measure: Callable[[], float]


def _distance(found: Tree, expected: Tree) -> float:
    """Returns the Euclidean distance of two trees, relative to the norm of `expected`."""
    ours, theirs = (
        np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (found, expected)
    )
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _product() -> float:
    a, b = np.random.RandomState(0).normal(size=(2, 256, 256)).astype(np.float32)
    return _distance(jax.jit(dot)(a, b), a.astype(np.float64) @ b)


def _attend(_: None, qkv: Array, *, kernel: attention.Kernel, causal: bool) -> tuple[Array, Array]:
    mixed, backward = jax.vjp(lambda a: kernel(a[:, 0], a[:, 1], a[:, 2], causal), qkv)
    return mixed, backward(jnp.cos(mixed))[0]


def _attention(kernel: attention.Kernel, shape: tuple[int, int, int], causal: bool) -> float:
    qkv = np.random.RandomState(0).normal(size=(2 * jax.device_count(), 3, *shape))
    qkv = qkv.astype(chips.compute_dtype())
    found = devices.map_rows(_attend, None, qkv, 2, kernel=kernel, causal=causal)
    plain = qkv.astype(np.float32)
    expected = devices.map_rows(_attend, None, plain, 2, kernel=attention.reference, causal=causal)
    return max(map(_distance, found, expected))


def _attention_checks(limit: float) -> Iterator[Check]:
    """Yields checks at the lengths and head sizes of `quick`, of ELF-M and of the encoder."""
    for shape, causal in [((32, 3, 32), False), ((1036, 2, 66), False), ((1024, 2, 64), True)]:
        kernel = attention.choose(shape[0], shape[2], chips.compute_dtype())
        name = f"attention {kernel.__name__}, {shape[0]} tokens{', causal' * causal}"
        measure = functools.partial(_attention, kernel, shape, causal)
        yield Check(name, "values and gradients against plain float32", limit, measure)


def _experiment(workdir: Path, kinds: Sequence[str]) -> Pipeline:
    """Builds tiny stages of these kinds and their teachers, after ELF on contextual latents."""
    needed = with_teachers("smoke", FIRST_TEACHER, *kinds)
    stages = {}
    for kind in needed:
        stage = presets.stage("smoke", kind)
        if stage.parent and METHODS[kind].sampler.reads_probabilities:
            # Contextual latents have no table, and so no probabilities in each pass.
            stages[f"{kind}_teacher"] = presets.stage("smoke", stage.parent, network=_POSTERIOR)
            stage.parent = f"{kind}_teacher"
        stages[kind] = stage
    config = presets.experiment("smoke", **stages)
    first = config[config.stages[0]]
    encoder = gpt2.GPT2(markov.tokenizer().size, _LENGTH, depth=2, width=32, heads=2)
    untrained.write_gpt2(encoder, workdir / "encoder", std=0.1)
    config.data.update(length=_LENGTH, packing="wrapped")
    config.compute.update(log_every=_STEPS // 4, checkpoint_every=_STEPS // 2, max_skipped=1)
    first.update(full_vocabulary=True)
    first.latents.update(kind="contextual", encoder=str(workdir / "encoder"))
    first.latents.update(mean=0.0, std=1.0)
    for name in config.stages:
        config[name].update(steps=_STEPS, batch_size=config[name].group_size * jax.device_count())
    return Pipeline(Experiment.parse(config.to_dict()), workdir)


def _denoise(model: Model, x: Array) -> Array:
    if isinstance(model, TokenModel):
        return model.logits(x, 0.3)
    return model.denoise(x, 0.3, -x)


def _update(stages: Pipeline, name: str) -> float:
    run = stages.run(name)
    assert run.path
    if not all(line["grad_norm"] > 0 for line in progress.read_metrics(run.path)):
        raise ValueError("an update had no gradient")
    random, shape = np.random.RandomState(0), (jax.device_count(), _LENGTH)
    if isinstance(run.model, TokenModel):
        x: Tree = random.randint(run.model.vocab_size, size=shape)
    else:
        x = random.normal(size=(*shape, run.model.latent_dim)).astype(np.float32)
    found = devices.map_rows(_denoise, run.model.with_compute(dtype=chips.compute_dtype()), x, 1)
    with chips.assume(chips.Chip("cpu")), jax.default_device(jax.devices("cpu")[0]):
        return _distance(found, jax.jit(_denoise)(jax.device_get(run.model), x))


def _sample(stages: Pipeline, name: str) -> float:
    run, key, count = stages.run(name), jax.random.key(0), 2 * jax.device_count()
    steps = None if run.sampler and run.sampler.by_token else 2
    tokens = generation.generate(key, run, count, num_steps=steps)
    if len(np.unique(tokens, axis=0)) < count:
        raise ValueError("two samples are the same")
    return float(np.mean(tokens[:1] != generation.generate(key, run, 1, num_steps=steps)))


def _resume(stages: Pipeline) -> float:
    """Takes the first stage back to its checkpoint at half way, and trains it to the end again."""
    run = stages.run(name := stages.experiment.order[0])
    assert run.path
    files.write_json(run.path / manifest.FILENAME, run.manifest | {"digest": None})
    shutil.rmtree(run.path / checkpoints.FOLDER / str(_STEPS))
    if checkpoints.saved_steps(run.path) != [_STEPS // 2]:
        raise ValueError("there is no checkpoint to resume from")
    return _distance(stages.variant().run(name).model.params, run.model.params)


def _checks(workdir: Path, kinds: Sequence[str]) -> Iterator[Check]:
    limit, stages = _TOLERANCE[chips.compute_dtype().name], _experiment(workdir, kinds)
    yield Check("float32 product", "against float64", 1e-5, _product)
    yield from _attention_checks(limit)
    for name in stages.experiment.order:
        update, sample = (functools.partial(f, stages, name) for f in (_update, _sample))
        yield Check(f"update {name}", "the trained network against a CPU's float32", limit, update)
        yield Check(f"sample {name}", "tokens that change with the batch", 2 * limit, sample)
    resume = functools.partial(_resume, stages)
    yield Check("save and resume", "weights against an unbroken run", limit / 5, resume)


def _describe() -> Iterator[str]:
    plugins = (d for d in importlib.metadata.distributions() if d.name.startswith(_BACKENDS))
    versions = {"python": platform.python_version(), **manifest.versions()}
    versions |= {plugin.name: plugin.version for plugin in plugins}
    chip, device = chips.current(), jax.devices()[0]
    capability = f", compute capability {chip.capability}" if chip.capability else ""
    yield f"versions   {', '.join(f'{name} {number}' for name, number in versions.items())}"
    yield f"system     {platform.platform()}"
    yield f"devices    {jax.device_count()} x {device.device_kind} ({chip.platform}{capability})"
    yield f"precision  {chips.compute_dtype().name}"
    yield f"XLA        {xla.options()}; XLA_FLAGS={os.environ.get('XLA_FLAGS', '')}"


def check(kind: str = MAIN_STUDENT) -> None:
    """Prints versions, devices and a line for each check. A miss ends in an error.

    Args:
      kind: the methods to check with their teachers, parted by commas; or "all".
    """
    kinds = (
        list(METHODS)
        if kind == "all"
        else [find(k.strip(), "--kind").kind for k in kind.split(",")]
    )
    runtime.start(0)
    print(*_describe(), f"\n{'check':<42}{'result':<8}{'error':<9}{'limit':<7}seconds", sep="\n")
    missed = []
    with tempfile.TemporaryDirectory() as workdir, notices.warnings_only():
        for name, error, limit, measure in _checks(Path(workdir), kinds):
            start = time.perf_counter()
            try:
                found = measure()
            except Exception as problem:  # Whatever breaks is a line of the report.
                found, error = np.nan, f"{type(problem).__name__}: {brief(problem)}"
            missed += [name] * (not found <= limit)
            result, seconds = "ok" if found <= limit else "MISS", time.perf_counter() - start
            print(
                f"{name:<42}{result:<8}{found:<9.1e}{limit:<7g}{seconds:<9.0f}{error}", flush=True
            )
    if missed:
        raise UserError(f"{len(missed)} check(s) missed: {'; '.join(missed)}")
