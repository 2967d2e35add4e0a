"""A sampler and a model together: their options, and one pure function from keys to token ids."""

import jax
import jax.numpy as jnp

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.types import Array, Cond
from fixedpoint_flow.methods.base import CONTROLS, Sampler
from fixedpoint_flow.models.base import Model
from fixedpoint_flow.support.options import Count, Json, Option


def options_of(sampler: Sampler, model: Model) -> dict[str, Option]:
    """All that can be set when this sampler runs this model."""
    control = {name: CONTROLS[name] for name in model.controls}
    return {"length": Option(Count), **control, **sampler.options}


def diversity_of(sampler: Sampler, model: Model) -> str:
    """The option that raises the entropy: the model's own, else the sampler's; or empty."""
    return next(
        (name for name in ("rarity", "temperature") if name in model.controls), sampler.diversity
    )


def sample_ids(
    sampler: Sampler, model: Model, keys: Array, settings: Json, prompts: Cond = None
) -> tuple[Array, Array]:
    """A text for each key, as the model's ids; and the passes that each took, decoding included."""
    length = settings["length"]
    cond = {name: jnp.full(1, settings[name], jnp.float32) for name in model.controls} or None
    given = {name: settings[name] for name in sampler.options if name in settings}

    def one(key: Array, prompt: Cond) -> tuple[Array, Array]:
        own = pinning.with_prompt(cond, jax.tree.map(lambda a: a[None], prompt))
        sample = sampler.sample(key, model, length, own, **given)
        if not hasattr(sample, "num_evals") or jnp.shape(sample.x)[:2] != (1, length):
            raise ValueError("a sampler returns Sample(x, num_evals), with x of [1, length, ...]")
        return sample.x[0], jnp.ravel(sample.num_evals)[0]

    x, passes = jax.vmap(one)(keys, prompts)
    x = pinning.pin(x, prompts)
    passes *= 2 if prompts and model.prompt_guidance != 1 else 1
    ids, axes = model.likeliest(x, cond), tuple(range(1, x.ndim))
    if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError("a sampler of tokens returns whole-number ids [1, length]")
    # An argmax over NaN is 0, which would pass for a token.
    return jnp.where(jnp.isfinite(x).all(axes)[:, None], ids, -1), passes + model.decoder_passes
