"""The types of the callables that a user supplies. Arrays are `[B, ...]` and times are `[B]`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

Array = jax.Array
Time = jax.Array | float
Cond = Mapping[str, jax.Array] | None

Tree = Any
"""Any tree of arrays that JAX can flatten: parameters, a model, an optimiser's state."""

Denoise = Callable[[Array, Array, Array, Cond], Array]
"""`denoise(x, t, z, cond)`: the estimate of the data from state x and an earlier estimate z."""

TwoTime = Callable[[Array, Array, Array, Cond], Array]
"""`two_time(x, s, t, cond)`: the two-time denoiser that carries x from time s to time t."""

Decode = Callable[[Array, Cond], Tree]
"""`decode(x, cond)`: token logits `[B, L, V]`, as an array or as a `Readout`."""

Quantile = Callable[[Array], Array]
"""An increasing map from probabilities to times, with 0 to 0 and 1 to 1."""

Record = Callable[[Array], Tree]
"""`record(z)`: the tree of arrays that a trace keeps of one iterate or state."""
