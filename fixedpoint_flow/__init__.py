"""Self-conditioned flow map language models (Yoo et al., arXiv:2607.00714) in JAX.

Each name is imported on first use, so the samplers and losses need only jax and chex to be loaded.
"""

import importlib

__version__ = "0.3.0"
_HOMES = {
    "core.flow": ("interpolate", "velocity", "jump", "semigroup_weight", "semigroup_target"),
    "core.times": ("logit_normal", "time_grid"),
    "core.solvers": ("picard", "anderson", "fixed_point", "Solution"),
    "core.sampling": ("sample_flow", "sample_flow_map", "Sample"),
    "objectives.self_conditioned": ("self_conditioned_loss",),
    "objectives.decoder": ("decoder_loss",),
    "objectives.regression": ("regression_loss",),
    "objectives.cdeq": ("cdeq_loss",),
    "objectives.flow_map": ("flow_map_loss",),
    "objectives.matching": ("dmd_loss", "critic_loss", "mmd_loss"),
    "support.options": ("Range",),
    "models.base": ("Model", "Family"),
    "models.tokens": ("TokenModel",),
    "methods.base": ("Method", "Sampler", "Auxiliary"),
    "methods.samplers": ("FLOW_SAMPLER", "FLOW_MAP_SAMPLER"),
    "methods.matching": ("write_drafts",),
    "methods.registry": ("METHODS",),
    "runs.run": ("Run",),
    "runs.storage": ("load_run",),
    "interop.conversion": ("import_checkpoint",),
    "runs.generation": ("generate", "generate_texts"),
    "jobs.train": ("train",),
    "jobs.score": ("score",),
    "jobs.compare": ("compare",),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
