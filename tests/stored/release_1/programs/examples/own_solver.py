"""Your own solver, on a trained teacher.

python examples/own_solver.py runs/teacher-HASH

A solver is any hashable object with `init` and `update`. It only proposes the next input:
`fixed_point` makes the calls, counts them and stops.
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp

import fixedpoint_flow as fpf


@dataclasses.dataclass(frozen=True)
class HeavyBall:
    """Picard iteration that carries on a little in the direction of its last move."""

    momentum: float = 0.1

    def init(self, z):
        return z

    def update(self, previous, z, fz):
        return fz + self.momentum * (z - previous), z


run = fpf.load_run(sys.argv[1])
key = jax.random.key(0)
x = jax.random.normal(key, (16, run.manifest["length"], run.model.network.latent_dim))

calls = {}
for name, solver in {"picard": fpf.picard(), "heavy ball": HeavyBall()}.items():
    solution = fpf.fixed_point(
        lambda z: run.model.denoise(x, 0.2, z),
        jnp.zeros_like(x),
        max_evals=100,
        solver=solver,
        tol=1e-3,
    )
    calls[name] = float(solution.num_evals.mean())
    print(f"{name}: {calls[name]:.1f} calls to a residual of 1e-3")

tokens = fpf.generate(key, run, 2, num_steps=8, max_evals=3, solver=HeavyBall())
print(*run.texts(tokens), sep="\n")
