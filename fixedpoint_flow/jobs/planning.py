"""`--dry_run`: what an experiment still has to train, and what that will take."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from fixedpoint_flow import devices
from fixedpoint_flow.data import sources
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.latents import Encoder
from fixedpoint_flow.networks import gpt2
from fixedpoint_flow.runs import models
from fixedpoint_flow.runs import run as runs
from fixedpoint_flow.studies import catalogue
from fixedpoint_flow.training import cost, outline
from fixedpoint_flow.training.pipeline import DATA, Pipeline
from fixedpoint_flow.training.step import Frozen, Update

_GB = 1e9
_HEADROOM = 0.9


def _shaped(model: models.Model) -> models.Model:
    return model.replace(params=models.param_shapes(model))


def _model(pipeline: Pipeline, name: str, vocab_size: int) -> tuple[models.Model, str]:
    """A stage's model without weights, and the name of its encoder if it has one."""
    stage = pipeline.settings[name]
    if given := stage["run"] or stage["init"]:
        run = runs.read_outline(Path(given))
        latents = run.manifest["latents"]
        model = run.model
    elif stage["parent"]:
        model, encoder = _model(pipeline, stage["parent"], vocab_size)
        return model.replace(network=model.student_network(stage["kind"])), encoder
    else:
        latents = stage.get("latents", {"kind": "learned"})
        model = models.build(outline.architecture(stage, vocab_size), None)
    if latents["kind"] == "contextual":
        return model, latents["encoder"]
    shape = model.network.vocab_size, model.network.latent_dim
    return model.replace(table=jax.ShapeDtypeStruct(shape, jnp.float32)), ""


def outline_step(pipeline: Pipeline, name: str, vocab_size: int) -> tuple[Update, Frozen]:
    """A stage's update and all that it holds frozen, as shapes only."""
    settings, stage = pipeline.settings, pipeline.settings[name]
    dtype = devices.compute_dtype(settings["precision"])
    student, encoder_name = _model(pipeline, name, vocab_size)
    student = student.with_compute(dtype=dtype, remat=settings["compute"]["remat"])
    teacher = encoder = None
    if stage["parent"]:
        teacher = _shaped(
            _model(pipeline, stage["parent"], vocab_size)[0].with_compute(dtype=dtype)
        )
    if encoder_name:
        scalar, vocabulary = jnp.zeros(()), jnp.arange(student.network.vocab_size)
        encoder = Encoder(gpt2.outline(encoder_name, dtype), scalar, scalar, vocabulary)
    return Update(stage, settings["compute"], student), Frozen(student, teacher, encoder)


def _memory_limit() -> float:
    if statistics := jax.local_devices()[0].memory_stats():
        return float(statistics["bytes_limit"])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / jax.local_device_count()


def _advice(update: Update, held: float, working: float, limit: float) -> str:
    """Assumes that working memory is in proportion to the rows that a device takes at a time."""
    accumulate, groups, _ = update.batch_shape
    most = accumulate * groups // update.mesh.size
    for count in (n for n in range(1, most + 1) if most % n == 0):
        if held + working * accumulate / count <= _HEADROOM * limit:
            if count <= accumulate:
                return f"fits {limit / _GB:.3g} GB"
            return f"to fit {limit / _GB:.3g} GB, use --config.compute.accumulate={count}"
    return (
        f"no accumulation fits {limit / _GB:.3g} GB; "
        "try compute.remat, compute.fsdp or a smaller group_size"
    )


def _estimate(pipeline: Pipeline, name: str, vocab_size: int, limit: float) -> list[str]:
    stage, length = pipeline.settings[name], pipeline.settings["data"]["length"]
    update, frozen = outline_step(pipeline, name, vocab_size)
    memory = update.compile(frozen, length).memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    flops = cost.update_flops(stage, frozen, length)
    advice = _advice(update, held, memory.temp_size_in_bytes, limit)
    return [
        f"{name}: to train, {stage['steps']:,} updates of {stage['batch_size']} x {length} tokens",
        f"  parameters  {models.count_params(frozen.student):,}",
        f"  FLOPs       {flops:.3g} an update, {flops * stage['steps']:.3g} in all",
        f"  memory      {(held + memory.temp_size_in_bytes) / _GB:.3g} GB a device on "
        f"{update.mesh.size} {jax.default_backend()} device(s), with "
        f"accumulate={update.batch_shape[0]}: {advice}",
    ]


def plan(pipeline: Pipeline, device_memory: float | None = None) -> str:
    """Describes each stage. It compiles, but reads no text and writes nothing in the workdir."""
    source, reading = pipeline.settings["data"]["source"], pipeline.reading
    store = stores.find(source, pipeline.workdir / DATA, **reading)
    limit = device_memory * _GB if device_memory else _memory_limit()
    if store:
        lines = [f"data: {source}, prepared, {len(store.tokens):,} tokens"]
    else:
        lines = [f"data: {source}, to prepare; until then sizes assume the whole vocabulary"]
    for variant, name in catalogue.needs(pipeline):
        root: Mapping[str, Any] = variant.settings[variant.chain(name)[0]]
        if store and (run := variant.obtain(name, train=False)):
            lines.append(f"{name}: done, {run.path}")
        elif given := variant.settings[name]["run"]:
            lines.append(f"{name}: done, {runs.read_outline(Path(given)).path}")
        elif store and "full_vocabulary" in root:
            lines += _estimate(
                variant, name, len(outline.vocabulary_of(root, variant.corpus)), limit
            )
        else:
            words = store.tokenizer if store else sources.resolve(source, **reading).tokenizer()
            lines += _estimate(variant, name, words.size, limit)
    return "\n".join(lines)
