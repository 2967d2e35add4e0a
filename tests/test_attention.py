"""Each platform's attention against XLA's. The TPU's kernel is interpreted where there is none."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fixedpoint_flow import devices
from fixedpoint_flow.networks import attention

ON_TPU = jax.default_backend() == "tpu"
KERNELS = {
    "by_head": (attention.by_head, 300, jnp.float32, 1e-4),
    "splash": (functools.partial(attention.splash, interpret=not ON_TPU), 140, jnp.float32, 1e-4),
    "cudnn": (attention.cudnn, 140, jnp.bfloat16, 0.1),
}


def differentiated(kernel, causal, mesh):
    """As in an update: a gradient through groups that lie on different devices."""

    def total(qkv):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            mixed = jax.vmap(lambda a: kernel(*a, causal), spmd_axis_name=devices.AXIS)(qkv)
        return jnp.sin(mixed.astype(jnp.float32)).sum(), mixed

    return jax.jit(jax.grad(total, has_aux=True), in_shardings=devices.along(mesh, 0))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients(name, causal):
    if name == "cudnn" and jax.default_backend() != "gpu":
        pytest.skip("cuDNN needs a GPU")
    (kernel, length, dtype, tolerance), mesh = KERNELS[name], devices.make_mesh()
    qkv = list(np.random.RandomState(0).normal(size=(3, mesh.size, 1, length, 2, 12)).astype(dtype))
    ours, theirs = (differentiated(f, causal, mesh)(qkv) for f in (kernel, attention.reference))
    chex.assert_trees_all_close(ours, theirs, atol=tolerance)


def test_the_tpus_kernel_lowers_at_the_papers_shape():
    mesh = devices.make_mesh()
    qkv = [jax.ShapeDtypeStruct((mesh.size, 2, 1036, 12, 64), jnp.bfloat16)] * 3
    traced = differentiated(attention.splash, False, mesh).trace(qkv)
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_the_reference_can_be_asked_for(monkeypatch):
    q = jax.ShapeDtypeStruct((1, 1036, 12, 64), jnp.bfloat16)
    assert attention.choose(jax.ShapeDtypeStruct((1, 32, 3, 32), q.dtype)) is attention.reference
    monkeypatch.setenv("FIXEDPOINT_FLOW_ATTENTION", "XLA")
    assert attention.choose(q) is attention.reference
