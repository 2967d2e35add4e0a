"""What a teacher's latents are like: their scale, their rank, and when a token can be read.

python benchmarks/latents.py [--config=contextual] [--set=KEY=VALUE ...] [--tokens=65536]

It trains nothing. A token is read from one position by Bayes' rule, for a Gaussian around each
token's mean latent. Each result is a line of JSON.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

from fixedpoint_flow.config import overrides
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.core.schedule import Flow
from fixedpoint_flow.hardware import devices, runtime
from fixedpoint_flow.training.pipeline import Pipeline

CONFIG = flags.DEFINE_string("config", "contextual", "The experiment whose teacher has them.")
SETTINGS = flags.DEFINE_multi_string("set", [], "KEY=VALUE, as after --config.")
TOKENS = flags.DEFINE_integer("tokens", 2**16, "To fit on. An eighth more is held out.", 256)
WORKDIR = flags.DEFINE_string("workdir", "runs", "Where the prepared text goes.")
_RANKS, _LEVELS = (1, 32, 128, 192, 384), (0.1, 0.25, 0.5, 0.75, 0.9, 0.99)


def _show(**figures: object) -> None:
    rounded = json.loads(
        json.dumps(figures, default=float), parse_float=lambda s: round(float(s), 3)
    )
    print(json.dumps(rounded), flush=True)


def _latents(pipeline: Pipeline, tokens: np.ndarray) -> np.ndarray:
    space, vocabulary = pipeline.experiment.stages["teacher"].latents, pipeline.corpus.vocabulary()
    assert space
    constants = space.constants(pipeline.corpus, vocabulary) | {"vocabulary": vocabulary}
    ids = np.searchsorted(vocabulary, tokens)
    if (encoder := space.load_encoder(constants, jnp.float32)) is None:
        return constants["table"][ids]
    size = devices.rows_at_a_time(ids.shape[1])
    return devices.map_rows(type(encoder).__call__, encoder, ids, size)


def _scale_and_rank(x: np.ndarray) -> None:
    squares, flat = np.mean(x**2, axis=(0, 2)), x.reshape(-1, x.shape[-1])
    first, later = np.sqrt([squares[0], squares[1:].mean()])
    _show(mean=x.mean(), rms_first_position=first, rms_later=later, largest=np.abs(x).max())
    variances = np.linalg.eigvalsh(np.cov(flat.T))[::-1]
    _show(variance_within_rank={k: variances[:k].sum() / variances.sum() for k in _RANKS})


def _reading(x: np.ndarray, tokens: np.ndarray, fitted: int, flow: Flow) -> None:
    """Fits on the first `fitted` positions, and reads the others."""
    known, classes, counts = np.unique(tokens[:fitted], return_inverse=True, return_counts=True)
    means = np.zeros((len(known), x.shape[1]))
    np.add.at(means, classes, x[:fitted] / counts[classes, None])
    within, axes = np.linalg.eigh(np.cov((x[:fitted] - means[classes]).T, ddof=len(known)))
    _show(variance_from_the_token=1 - within.sum() / x[:fitted].var(axis=0).sum())
    means, clean = means @ axes, x[fitted:] @ axes
    noise = flow.noise_scale * np.random.RandomState(0).normal(size=clean.shape)
    for level in (*_LEVELS, 1.0):
        t = float(flow.quantile(jnp.asarray(level)))
        precision = 1 / (t**2 * within + ((1 - t) * flow.noise_scale) ** 2 + 1e-6)
        state, centres = t * clean + (1 - t) * noise, t * means
        logits = (state * precision) @ centres.T - centres**2 @ precision / 2 + np.log(counts)
        _show(level=level, t=t, read=np.mean(known[logits.argmax(axis=1)] == tokens[fitted:]))


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    runtime.start(cpu_devices=0)
    settings = overrides.load(CONFIG.value, [f"--config.{s}" for s in SETTINGS.value])
    pipeline = Pipeline(Experiment.parse(settings), Path(WORKDIR.value))
    corpus, count = pipeline.corpus, -(-TOKENS.value // pipeline.corpus.length)
    rows = corpus.train.read(corpus.train.spread(count))
    tokens = np.concatenate([rows, corpus.held_out_rows(count // 8 + 1)])
    x = _latents(pipeline, tokens)
    _scale_and_rank(x[len(rows) :])
    flow = Flow(**pipeline.experiment.stages["teacher"].given["flow"])
    _reading(x.reshape(tokens.size, -1), tokens.ravel(), rows.size, flow)


if __name__ == "__main__":
    app.run(main)
