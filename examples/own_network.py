"""A network of your own, trained as a teacher and then distilled into a smaller flow map.

python -m fixedpoint_flow.main --config=examples/own_network.py[:smoke|quick|gpu|paper]
python -m fixedpoint_flow.main --mode=sample --run=runs/student-HASH --trust_code --num_steps=2

The network is a stack of gated convolutions. Its fields are config keys, such as
--config.teacher.network.depth=6. An edit to it gives both stages new run folders.
"""

import flax.linen as nn
import jax.numpy as jnp

import fixedpoint_flow as fpf
from fixedpoint_flow import presets


class GatedConvolutions(nn.Module):
    width: int = 96
    depth: int = 4
    kernel: int = 5

    @nn.compact
    def __call__(self, x, z, s, t, cond):
        """The estimate of the data `[B, L, d]` from the state x and the earlier estimate z.

        The times and `cond["guidance"]` are `[B]`. A teacher always has s = t. A flow map jumps
        from s to t, and its z is zero.
        """
        scalars = jnp.stack([s, t, t - s, jnp.log(cond["guidance"])], axis=-1)
        context = nn.silu(nn.Dense(self.width)(scalars))[:, None]
        h = nn.Dense(self.width)(jnp.concatenate([x, z], axis=-1))
        for _ in range(self.depth):
            scale, shift = jnp.split(nn.Dense(2 * self.width)(context), 2, axis=-1)
            normed = nn.LayerNorm()(h) * (1 + scale) + shift
            mixed = nn.Conv(self.width, (self.kernel,))(normed)
            h += nn.Dense(self.width)(nn.silu(mixed) * nn.Dense(self.width)(normed))
        return nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros)(nn.LayerNorm()(h))


CONVOLUTIONS = fpf.Family("convolutions", GatedConvolutions)


def get_config(preset="quick"):
    size = presets.choose(preset, smoke=dict(width=32, depth=1), gpu=dict(width=512, depth=12))
    teacher = presets.stage(preset, "teacher", family=CONVOLUTIONS, network=size)
    # Without `network`, the student would have its teacher's size and start from its weights.
    student = presets.stage(preset, "online", network=dict(width=teacher.network.width * 3 // 4))
    return presets.experiment(preset, teacher=teacher, student=student)
