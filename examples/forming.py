"""Draws a text as it forms: the pretrained flow map's draft after each of its four steps.

python examples/forming.py forming.png
"""

import sys

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

import fixedpoint_flow as fpf

STEPS, SHOWN = 4, 16

run = fpf.load_run("sotu")
model, flow = run.model, run.model.flow
shape = STEPS, 1, run.metadata.length, model.latent_dim
noises = flow.noise_scale * jax.random.normal(jax.random.key(0), shape)

draft, states = jnp.zeros(shape[1:]), {"noise": noises[0]}
for step, t in enumerate(fpf.time_grid(STEPS, flow.quantile)[:-1]):
    draft = model.draft(fpf.interpolate(noises[step], draft, t), t, draft)
    states[f"step {step + 1}"] = draft

# Each position is decoded alone, so that the same position stands in one column.
rows = [[" ".join(t.split()) for t in run.decode(x[0, :SHOWN, None])] for x in states.values()]
widths = [1 + max(map(len, column)) for column in zip(*rows, strict=True)]

figure = Figure((0.08 * (sum(widths) + 9), 0.3 * len(rows) + 0.3))
axes = figure.add_axes((0, 0, 1, 1), xlim=(-9, sum(widths)), ylim=(len(rows), -1))
axes.axis("off")
style = dict(family="monospace", size=9, va="center", parse_math=False)
for line, (name, row) in enumerate(zip(states, rows, strict=True)):
    axes.text(-8, line, name, color="#0072B2", **style)
    for place, word in enumerate(row):
        colour = "black" if word == rows[-1][place] else "darkgray"
        axes.text(sum(widths[:place]), line, word, color=colour, **style)
figure.savefig(sys.argv[1], dpi=150)
