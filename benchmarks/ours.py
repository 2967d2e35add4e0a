"""The cases, through the functions that fixedpoint_flow's own jobs call."""

import dataclasses
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cases
import jax
import jax.numpy as jnp
import numpy as np
from cases import Prepared, Shape
from jax.sharding import Mesh

from fixedpoint_flow import presets
from fixedpoint_flow.config import overrides
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.core import chips
from fixedpoint_flow.core.precision import dot
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.data import tokenizer
from fixedpoint_flow.hardware import cards, devices, memory, runtime
from fixedpoint_flow.methods.registry import METHODS
from fixedpoint_flow.models import dit, elf
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.networks import gpt2, pretrained, untrained
from fixedpoint_flow.runs import generation
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.scores import judge, scoring
from fixedpoint_flow.spaces.contextual import HiddenStates
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.training import building, cost, optimizer
from fixedpoint_flow.training.building import Networks
from fixedpoint_flow.training.step import TrainStep, share_devices

_CONTEXT, _QUICK_VOCABULARY, _QUEUED = 1024, 2048, 3


def _model(shape: Shape, kind: str = "teacher") -> Model:
    """Without weights. ELF* and its student have phase tokens."""
    sizes = dict(shape.network._asdict(), latent_dim=shape.latent_dim, vocab_size=shape.vocab_size)
    sizes |= dict(bottleneck=shape.bottleneck, phase_tokens=4 * (kind in ("elf_star", "offline")))
    return elf.ELF.build(sizes, {}).with_compute(dtype=chips.compute_dtype(shape.precision))


def _pass_flops(model: Model, shape: Shape) -> float:
    assert model.family.pass_flops
    return model.family.pass_flops(model.network, shape.length)


def random_like(shapes: Tree) -> Tree:
    """Returns small random arrays in place of a tree of shapes."""
    random = np.random.default_rng(0)

    def draw(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.asarray((random.random(leaf.shape, np.float32) - 0.5) / 16, leaf.dtype)

    return jax.tree.map(draw, shapes)


def _weighted(model: Model) -> Model:
    return model.replace(params=random_like(model.abstract_params()))


def _peak_bytes() -> int:
    return int((jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0))


def _compiled(call: cases.Call, flops: float, dtype: np.dtype, repeats: int = 1) -> Prepared:
    """Makes a case's first call, which compiles it."""
    figures = {"compile_seconds": cases.seconds_of(call), "flops": flops, "dtype": dtype.name}
    return Prepared(call, figures, repeats, _peak_bytes)


def _over_rows(function: Callable[..., Tree], shared: Tree, rows: Array) -> cases.Call:
    mesh = devices.make_mesh(jax.local_devices()[: None if chips.on_cpu() else 1])
    placed = jax.device_put((shared, rows), (devices.along(mesh, None), devices.along(mesh, 0)))

    def call() -> None:
        jax.block_until_ready(devices.over_rows(function, mesh)(*placed))

    return call


def product(dtype: str) -> Prepared:
    """Prepares a large matrix product on the case's devices, as the yardstick of its rate."""
    size = 2048 if chips.on_cpu() else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    call = _over_rows(lambda right, left: dot(left, right), matrix, matrix.T)
    return dataclasses.replace(_compiled(call, 2.0 * size**3, matrix.dtype), needs_warming=True)


def _pass(shape: Shape) -> Prepared:
    model = _weighted(_model(shape))
    x = jax.random.normal(jax.random.key(0), (shape.samples, 2, shape.length, shape.latent_dim))
    call = _over_rows(lambda model, x: model.denoise(x[:, 0], 0.5, x[:, 1]), model, x)
    return _compiled(call, shape.samples * _pass_flops(model, shape), model.dtype)


def _writing(kind: str, model: Model, shape: Shape, flops: float, **options: Tree) -> Prepared:
    sampler = getattr(presets, kind)("paper").sample.to_dict()
    manifest = dict(kind=kind, sample=sampler, length=shape.length, precision=shape.precision)
    run = Run(
        _weighted(model), manifest, {"vocabulary": np.arange(shape.vocab_size)}, METHODS[kind]
    )

    def call() -> None:
        key, count = jax.random.key(0), shape.samples
        generation.generate(key, run, count, batch_size=count, **options)

    return _compiled(call, shape.samples * flops, chips.compute_dtype(shape.precision))


def _generate(case: str, shape: Shape) -> Prepared:
    kind, steps = "teacher" if case == "teacher_32" else "online", cases.GENERATION[case]
    model = _model(shape)
    head = 2 * shape.length * shape.latent_dim * shape.vocab_size
    return _writing(
        kind, model, shape, (steps + 1) * _pass_flops(model, shape) + head, num_steps=steps
    )


def _left_to_right(shape: Shape) -> Prepared:
    sizes = dict(shape.network._asdict(), vocab_size=shape.vocab_size, causal=True)
    model = dit.DIT.build(sizes, {})
    flops = _pass_flops(model, shape)
    return _writing("autoregressive", model, shape, flops, num_steps=shape.length)


def _muon_flops(params: Tree) -> float:
    def one(m: int, n: int) -> int:
        if chips.on_cpu():
            return 4 * m * m * n + 17 * 2 * m**3
        return 5 * (4 * m * m * n + 2 * m**3)

    routed = zip(jax.tree.leaves(params), jax.tree.leaves(optimizer.route(params)), strict=True)
    return float(sum(one(*sorted(a.shape)) for a, name in routed if name == "muon"))


def _updating(stage: Stage, networks: Networks, length: int, mesh: Mesh, repeats: int) -> Prepared:
    """Like the training loop, a call queues its `repeats` updates before it waits for them."""
    update, student = TrainStep(stage, networks, length, mesh), networks.student
    networks = update.place(networks)
    state = update.start(0, networks, _weighted(student).params)
    shape, vocab_size = (*update.batch_shape, length), student.network.vocab_size
    ids = np.random.default_rng(0).integers(vocab_size, size=shape, dtype=np.int32)
    inputs = jax.device_put((ids, np.zeros(mesh.size, bool)), update.batch_sharding)
    start, program = time.perf_counter(), update.compile()
    figures = {"compile_seconds": time.perf_counter() - start, "dtype": student.dtype.name}

    def call() -> float:
        nonlocal state
        for _ in range(repeats):
            state, metrics = program(state, networks, 0, 0, *inputs)
        return float(jax.block_until_ready((state, metrics))[1]["loss"])

    flops = cost.update_flops(stage, networks, length)
    figures["flops"] = flops and flops + (1 + len(stage.auxiliaries)) * _muon_flops(state.params)
    return Prepared(call, figures, repeats, _peak_bytes, program.as_text)


def _update(case: str, shape: Shape) -> Prepared:
    kind = cases.UPDATES.get(case, "online")
    stage = getattr(presets, kind)("paper").to_dict()
    stage.update(batch_size=shape.rows, group_size=shape.group_size, warmup_share=0.0)
    stage["decoder_share"] = shape.decoder_rows / shape.rows
    stage["reuse"] = shape.reuse if case == cases.REUSE else 1
    if "diagonal_share" in stage["loss"]:
        stage["loss"]["diagonal_share"] = shape.diagonal_rows / (shape.rows - shape.decoder_rows)
    dtype = chips.compute_dtype(shape.precision, shape.network.width)
    shape = dataclasses.replace(shape, precision=dtype.name)
    student = _model(shape, kind)
    teacher = _weighted(_model(shape, stage["parent"])) if stage["parent"] else None
    encoder = pretrained.load(shape.encoder_folder, student.dtype)
    constants = np.float32(0), np.float32(1), np.arange(shape.vocab_size, dtype=np.int32)
    networks = Networks(student, teacher, HiddenStates(encoder, *map(np.asarray, constants)), {})
    settings = Stage.parse(kind, stage)
    mesh = share_devices(settings, jax.local_devices()[: shape.groups])
    return _updating(settings, networks, shape.length, mesh, 1)


def quick(config: str, name: str, precision: str = "auto", flags: Sequence[str] = ()) -> Prepared:
    """Prepares the update of an experiment's stage, with random parameters and text.

    Args:
      config: the experiment, as `--config` takes it.
      name: the name of the stage.
      precision: the setting of that name.
      flags: further arguments of the form `--config.key=value`.

    Returns:
      The case.
    """
    given = overrides.load(config, [f"--config.precision={precision}", *flags])
    experiment = Experiment.parse(given, {}, config)
    runtime.start(experiment.compute.cpu_devices)
    stage = experiment.stages[name]
    networks = random_like(building.abstract(experiment, name, _QUICK_VOCABULARY)[1])
    mesh = share_devices(stage, jax.local_devices())
    return _updating(stage, networks, experiment.data.length, mesh, _QUEUED)


def _score(shape: Shape) -> Prepared:
    scorer = scoring.Scorer(judge.load_judge(shape.judge_folder))
    network = pretrained.architecture(shape.judge_folder)

    def call() -> None:
        scorer.score(shape.texts())

    head = 2 * shape.length * network.width * network.vocab_size
    flops = shape.samples * (network.pass_flops(shape.length) + head)
    return _compiled(call, flops, np.dtype("float32"))


def machine() -> Json:
    """Tells whether JAX finds no accelerator, and gives the name and peak rate of its device."""
    kind = jax.local_devices()[0].device_kind
    peaks = (card.peak_tflops * 1e12 for name, card in cards.CARDS.items() if name in kind.lower())
    return {"on_cpu": chips.on_cpu(), "device": kind, "peak": next(peaks, None)}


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


def prepare(case: str, shape: Shape) -> Prepared:
    """Prepares one case on one accelerator, or on all the cores of a CPU.

    Args:
      case: one of `cases.CASES`, or "left_to_right".
      shape: its sizes.

    Returns:
      The case.
    """
    runtime.start(min(shape.groups, memory.count_cores()))
    if case in cases.GENERATION:
        return _generate(case, shape)
    if case.startswith("update"):
        return _update(case, shape)
    return {"pass": _pass, "score": _score, "left_to_right": _left_to_right}[case](shape)
