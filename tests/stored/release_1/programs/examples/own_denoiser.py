"""Your own denoiser, through our solver and samplers.

python examples/own_denoiser.py

The data are -1 and +1 with equal chance, so the exact denoiser is a tanh. This one goes only half
of the way from its earlier estimate to that answer, and the fixed-point iteration does the rest.
"""

import jax
import jax.numpy as jnp

import fixedpoint_flow as fpf


def exact(x, t):
    t = t[:, None]
    return jnp.tanh(t * x / (1 - t) ** 2)


def denoise(x, t, z, cond):
    return (z + exact(x, t)) / 2


def two_time(x, s, t, cond):
    """A jump to t = 1 lands on the sign of x. So this is a flow map for one step."""
    return jnp.sign(x)


key = jax.random.key(0)
x0 = jax.random.normal(key, (1000, 1))
t = jnp.full(len(x0), 0.5)

solution = fpf.fixed_point(lambda z: denoise(x0, t, z, None), jnp.zeros_like(x0), max_evals=20)
flow = fpf.sample_flow(key, denoise, x0, fpf.time_grid(20), noise_scale=1.0, max_evals=8)
jumped = fpf.sample_flow_map(key, two_time, x0, fpf.time_grid(1), noise_scale=1.0)

solver_error = jnp.abs(solution.value - exact(x0, t)).max()
flow_error = jnp.abs(flow.x - jumped.x).mean()
print(f"fixed point against the exact denoiser: {solver_error:.1e}")
print(f"{flow.num_evals[0]} calls of the flow against one jump: {flow_error:.1e}")
