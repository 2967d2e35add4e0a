"""The cases, through the functions that fixedpoint_flow's own jobs call."""

import json
from pathlib import Path
from typing import Any

import cases
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from cases import Call, Shape, Stopwatch
from flax import traverse_util

from fixedpoint_flow import devices, presets
from fixedpoint_flow.data.latents import Encoder
from fixedpoint_flow.evaluation import judge, scoring
from fixedpoint_flow.jobs import runtime
from fixedpoint_flow.networks import elf, gpt2
from fixedpoint_flow.runs import generation, models
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.training import cost, optimizer
from fixedpoint_flow.training.step import Frozen, Update

_SIZES = ("depth", "width", "heads", "bottleneck", "latent_dim", "vocab_size")


def _model(shape: Shape, kind: str = "teacher") -> models.Model:
    """Without weights. ELF* and its student have phase tokens."""
    network = elf.ELF(
        **{name: getattr(shape, name) for name in _SIZES},
        phase_tokens=4 * (kind in ("elf_star", "offline")),
        dtype=devices.compute_dtype(),
    )
    return models.ElfModel(None, None, network, models.Flow())


def _weighted(model: models.Model) -> models.Model:
    random = np.random.default_rng(0)

    def draw(leaf: Any) -> jax.Array:
        return jnp.asarray((random.random(leaf.shape, np.float32) - 0.5) / 16)

    return model.replace(params=jax.tree.map(draw, models.param_shapes(model)))


def _compiled(watch: Stopwatch, function: Any, *arguments: Any) -> Call:
    with watch.compiling():
        program = jax.jit(function).lower(*arguments).compile()

    def call() -> None:
        jax.block_until_ready(program(*arguments))

    return call


def _multiply(watch: Stopwatch) -> tuple[Call, float]:
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), devices.compute_dtype())
    return _compiled(watch, jnp.dot, matrix, matrix.T), 2.0 * size**3


def _pass(shape: Shape, watch: Stopwatch) -> tuple[Call, float]:
    model = _weighted(_model(shape))
    x, z = jax.random.normal(jax.random.key(0), (2, shape.samples, shape.length, shape.latent_dim))
    call = _compiled(watch, models.ElfModel.denoise, model, x, 0.5, z)
    return call, shape.samples * cost.pass_flops(model.network, shape.length)


def _generate(case: str, shape: Shape, watch: Stopwatch) -> tuple[Call, float]:
    kind, steps = "teacher" if case == "teacher_32" else "online", cases.GENERATION[case]
    sampler = getattr(presets, kind)("paper").sample.to_dict()
    manifest = {"kind": kind, "sample": sampler, "length": shape.length, "precision": "auto"}
    run = Run(_weighted(_model(shape)), manifest, {})
    function, shared = generation.writer(jax.random.key(0), run, num_steps=steps)
    flops = (steps + 1) * cost.pass_flops(run.model.network, shape.length)
    flops += 2 * shape.length * shape.latent_dim * shape.vocab_size
    return _compiled(watch, function, shared, jnp.arange(shape.samples)), shape.samples * flops


def _muon_flops(params: Any, mesh: jax.sharding.Mesh) -> float:
    def one(m: int, n: int) -> int:
        if optimizer.suits_gram((m, n), mesh):
            return 4 * m * m * n + 17 * 2 * m**3
        return 5 * (4 * m * m * n + 2 * m**3)

    return float(sum(one(*sorted(a.shape)) for a in jax.tree.leaves(params) if a.ndim == 2))


def _update(case: str, shape: Shape, watch: Stopwatch) -> tuple[Call, float]:
    kind = cases.UPDATES.get(case, "online")
    stage = getattr(presets, kind)("paper").to_dict()
    stage.update(batch_size=shape.rows, group_size=shape.rows, warmup_share=0.0)
    stage["decoder_share"] = shape.decoder_rows / shape.rows
    stage["reuse"] = shape.reuse if case == cases.REUSE else 1
    if "diagonal_share" in stage["loss"]:
        stage["loss"]["diagonal_share"] = shape.diagonal_rows / (shape.rows - shape.decoder_rows)
    student = _model(shape, kind).with_compute(remat=shape.remat)
    update = Update(stage, {"accumulate": 1, "fsdp": False}, student)
    teacher = _weighted(_model(shape, stage["parent"])) if stage["parent"] else None
    encoder = gpt2.load(shape.encoder, devices.compute_dtype())
    constants = np.float32(0), np.float32(1), np.arange(shape.vocab_size, dtype=np.int32)
    frozen = update.place(Frozen(student, teacher, Encoder(encoder, *map(np.asarray, constants))))
    del encoder, teacher
    state = update.start(0, frozen.student, _weighted(student).params)
    ids = np.random.default_rng(0).integers(
        shape.vocab_size, size=(*update.batch_shape, shape.length), dtype=np.int32
    )
    with watch.compiling():
        program = update.compile(frozen, shape.length)

    def call() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(program(state, frozen, 0, 0, ids, np.zeros(1, bool)))
        return float(metrics["loss"])

    flops = cost.update_flops(stage, frozen, shape.length)
    return call, flops + _muon_flops(state.params, update.mesh)


def _score(shape: Shape, watch: Stopwatch) -> tuple[Call, float]:
    scorer, network = scoring.Scorer(judge.load_judge(shape.judge)), gpt2.architecture(shape.judge)

    def call() -> None:
        scorer.score(shape.texts())

    with watch.compiling():
        call()
    head = 2 * shape.length * network.width * network.vocab_size
    return call, shape.samples * (cost.pass_flops(network, shape.length) + head)


def write_small_encoder(shape: Shape) -> None:
    """Fills the folder `shape.encoder` with a random two-block GPT-2, which both sides can load."""
    settings = {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": shape.latent_dim}
    settings |= {"vocab_size": shape.vocab_size, "bos_token_id": 0, "eos_token_id": 0}
    Path(shape.encoder, "config.json").write_text(json.dumps(settings))
    shapes = traverse_util.flatten_dict(gpt2.outline(shape.encoder, jnp.float32).params)
    random, tensors = np.random.default_rng(0), {}
    for path, leaf in shapes.items():
        name = f"{path[0]}.{'bias' if path[-1] == 'bias' else 'weight'}"
        tensors[name] = random.normal(path[-1] == "scale", 0.02, leaf.shape).astype(np.float32)
    safetensors.numpy.save_file(tensors, Path(shape.encoder, "model.safetensors"))


def measure(case: str, shape: Shape, seconds: float) -> dict[str, Any]:
    """One case on one device, which is all the cores of a CPU. Call it in a fresh process."""
    runtime.start()
    jax.config.update("jax_enable_compilation_cache", False)
    watch = Stopwatch()
    if case == "multiply":
        call, flops = _multiply(watch)
    elif case in cases.GENERATION:
        call, flops = _generate(case, shape, watch)
    elif case.startswith("update"):
        call, flops = _update(case, shape, watch)
    else:
        call, flops = {"pass": _pass, "score": _score}[case](shape, watch)
    figures, device = watch.measure(call, seconds), jax.local_devices()[0]
    if statistics := device.memory_stats():
        figures["peak_gb"] = statistics["peak_bytes_in_use"] / 1e9
    return figures | {"flops": flops, "device": device.device_kind}
