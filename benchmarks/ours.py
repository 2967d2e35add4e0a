"""The cases, through the functions that fixedpoint_flow's own jobs call."""

import json
from collections.abc import Callable
from pathlib import Path

import cases
import jax
import jax.numpy as jnp
import numpy as np
from cases import Call, Shape, Stopwatch

from fixedpoint_flow import presets
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.core.precision import dot
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.data import tokenizer
from fixedpoint_flow.hardware import cards, chips, devices, runtime
from fixedpoint_flow.methods.registry import METHODS
from fixedpoint_flow.models import elf
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.networks import gpt2, untrained
from fixedpoint_flow.runs import generation
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores import judge, scoring
from fixedpoint_flow.spaces.contextual import HiddenStates
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.training import cost, optimizer
from fixedpoint_flow.training.building import Networks
from fixedpoint_flow.training.step import TrainStep

_CONTEXT = 1024


def _model(shape: Shape, kind: str = "teacher") -> Model:
    """Without weights. ELF* and its student have phase tokens."""
    sizes = dict(shape.network._asdict(), latent_dim=shape.latent_dim, vocab_size=shape.vocab_size)
    sizes |= dict(bottleneck=shape.bottleneck, phase_tokens=4 * (kind in ("elf_star", "offline")))
    return elf.ELF.build(sizes, {}).with_compute(dtype=chips.compute_dtype())


def _pass_flops(model: Model, shape: Shape) -> float:
    assert model.family.pass_flops
    return model.family.pass_flops(model.network, shape.length)


def _weighted(model: Model) -> Model:
    random = np.random.default_rng(0)

    def draw(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.asarray((random.random(leaf.shape, np.float32) - 0.5) / 16)

    return model.replace(params=jax.tree.map(draw, model.abstract_params()))


def _over_rows(watch: Stopwatch, function: Callable[..., Tree], shared: Tree, rows: Array) -> Call:
    mesh = devices.make_mesh(jax.local_devices()[: None if chips.on_cpu() else 1])
    placed = jax.device_put((shared, rows), (devices.along(mesh, None), devices.along(mesh, 0)))
    with watch.compiling():
        program = devices.over_rows(function, mesh).lower(*placed).compile()

    def call() -> None:
        jax.block_until_ready(program(*placed))

    return call


def _multiply_rate(seconds: float) -> float:
    size, watch = 2048 if chips.on_cpu() else 8192, Stopwatch()
    matrix = jax.random.normal(jax.random.key(0), (size, size), chips.compute_dtype())
    call = _over_rows(watch, lambda right, left: dot(left, right), matrix, matrix.T)
    return 2.0 * size**3 / float(watch.measure(call, seconds)["seconds"])


def _pass(shape: Shape, watch: Stopwatch) -> tuple[Call, float]:
    model = _weighted(_model(shape))
    x = jax.random.normal(jax.random.key(0), (shape.samples, 2, shape.length, shape.latent_dim))
    call = _over_rows(watch, lambda model, x: model.denoise(x[:, 0], 0.5, x[:, 1]), model, x)
    return call, shape.samples * _pass_flops(model, shape)


def _generate(case: str, shape: Shape, watch: Stopwatch) -> tuple[Call, float]:
    kind, steps = "teacher" if case == "teacher_32" else "online", cases.GENERATION[case]
    sampler = getattr(presets, kind)("paper").sample.to_dict()
    manifest = {"kind": kind, "sample": sampler, "length": shape.length, "precision": "auto"}
    constants = {"vocabulary": np.arange(shape.vocab_size)}
    run = Run(_weighted(_model(shape)), manifest, constants, METHODS[kind])

    def call() -> None:
        options: Json = {"num_steps": steps, "batch_size": shape.samples}
        generation.generate(jax.random.key(0), run, shape.samples, **options)

    with watch.compiling():
        call()
    flops = (steps + 1) * _pass_flops(run.model, shape)
    return call, shape.samples * (flops + 2 * shape.length * shape.latent_dim * shape.vocab_size)


def _muon_flops(params: Tree, mesh: jax.sharding.Mesh) -> float:
    def one(m: int, n: int) -> int:
        if optimizer.suits_gram((m, n), mesh):
            return 4 * m * m * n + 17 * 2 * m**3
        return 5 * (4 * m * m * n + 2 * m**3)

    return float(sum(one(*sorted(a.shape)) for a in jax.tree.leaves(params) if a.ndim == 2))


def _update(case: str, shape: Shape, watch: Stopwatch) -> tuple[Call, float]:
    kind = cases.UPDATES.get(case, "online")
    stage = getattr(presets, kind)("paper").to_dict()
    stage.update(batch_size=shape.rows, group_size=shape.group_size, warmup_share=0.0)
    stage["decoder_share"] = shape.decoder_rows / shape.rows
    stage["reuse"] = shape.reuse if case == cases.REUSE else 1
    if "diagonal_share" in stage["loss"]:
        stage["loss"]["diagonal_share"] = shape.diagonal_rows / (shape.rows - shape.decoder_rows)
    student = _model(shape, kind)
    teacher = _weighted(_model(shape, stage["parent"])) if stage["parent"] else None
    encoder = gpt2.load(shape.encoder_folder, chips.compute_dtype())
    constants = np.float32(0), np.float32(1), np.arange(shape.vocab_size, dtype=np.int32)
    networks = Networks(student, teacher, HiddenStates(encoder, *map(np.asarray, constants)), {})
    mesh = devices.make_mesh(jax.local_devices()[: shape.groups])
    settings = Stage.parse(kind, stage)
    update = TrainStep(settings, networks, shape.length, mesh)
    networks = update.place(networks)
    del encoder, teacher
    state = update.start(0, networks, _weighted(student).params)
    ids = np.random.default_rng(0).integers(
        shape.vocab_size, size=(*update.batch_shape, shape.length), dtype=np.int32
    )
    inputs = jax.device_put((ids, np.zeros(update.mesh.size, bool)), update.batch_sharding)
    with watch.compiling():
        program = update.compile()

    def call() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(program(state, networks, 0, 0, *inputs))
        return float(metrics["loss"])

    flops = cost.update_flops(settings, networks, shape.length) or 0.0
    return call, flops + _muon_flops(state.params, update.mesh)


def _score(shape: Shape, watch: Stopwatch) -> tuple[Call, float]:
    scorer = scoring.Scorer(judge.load_judge(shape.judge_folder))
    network = gpt2.architecture(shape.judge_folder)

    def call() -> None:
        scorer.score(shape.texts())

    with watch.compiling():
        call()
    head = 2 * shape.length * network.width * network.vocab_size
    return call, shape.samples * (gpt2.pass_flops(network, shape.length) + head)


def machine() -> Json:
    """Whether JAX finds no accelerator."""
    return {"on_cpu": chips.on_cpu()}


def write_gpt2s(shape: Shape) -> None:
    """Fills the shape's folder with its encoder and judge, in a form that both sides can load."""
    sizes = {
        shape.encoder_folder: (shape.vocab_size, _CONTEXT, *shape.encoder),
        shape.judge_folder: (shape.judge_vocab_size, _CONTEXT, *shape.judge),
    }
    for folder, size in sizes.items():
        untrained.write_gpt2(gpt2.GPT2(*size), Path(folder))
    words = [str(number) for number in range(shape.judge_vocab_size - 1)]
    tokenizer.Tokenizer.of_words(words).save(Path(shape.judge_folder))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": tokenizer.END_OF_TEXT}
    Path(shape.judge_folder, "tokenizer_config.json").write_text(json.dumps(settings))


def measure(case: str, shape: Shape, seconds: float) -> Json:
    """One case on one accelerator, or on all the cores of a CPU. Call it in a fresh process.

    The first turn of a case compiles it, and leaves the program for the later ones.
    """
    jax.config.update("jax_compilation_cache_dir", f"{shape.folder}/compiled")
    runtime.start(shape.groups)
    watch = Stopwatch()
    if case in cases.GENERATION:
        call, flops = _generate(case, shape, watch)
    elif case.startswith("update"):
        call, flops = _update(case, shape, watch)
    else:
        call, flops = {"pass": _pass, "score": _score}[case](shape, watch)
    figures, device = watch.measure(call, seconds), jax.local_devices()[0]
    if statistics := device.memory_stats():
        figures["peak_gb"] = statistics["peak_bytes_in_use"] / 1e9
    rate = flops / figures["seconds"]
    # A shared machine's speed drifts, so each turn measures the multiply rate afresh.
    figures["share_of_multiply_rate"] = rate / _multiply_rate(min(seconds, 1.0))
    for name, card in cards.CARDS.items():
        if name in device.device_kind.lower():
            figures["share_of_peak"] = rate / (card.peak_tflops * 1e12)
    return figures | {"flops": flops, "device": device.device_kind}
