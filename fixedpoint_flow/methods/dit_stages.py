"""The settings that the baselines share, in each preset.

`paper` is each method's own recipe. The others give them our optimiser and trunk size. In `quick`,
each method's steps take as long on two cores as those of our own teacher, or student. The
left-to-right model stops sooner, before it overfits.
"""

from ml_collections import ConfigDict

from fixedpoint_flow.methods import stages
from fixedpoint_flow.support.options import Json

FEW_STEPS = (1, 2, 4)
_WARMUP = 2500


def recipe(steps: int, batch_size: int, rate: float, warmup: int = _WARMUP, **more: object) -> Json:
    """The `paper` preset of a baseline: Adam at a constant rate, and an EMA that warms up."""
    adam = dict(optimizer="adam", adam_b2=0.999, adam_rate=rate, ema_warmup=True)
    return dict(adam, steps=steps, batch_size=batch_size, warmup_share=warmup / steps) | more


def rates(muon: float) -> Json:
    """Muon's rate, and Adam's at half of it."""
    return dict(muon_rate=muon, adam_rate=muon / 2)


def _stage(preset: str, kind: str, parent: str, common: Json, changes: Json) -> ConfigDict:
    optimiser = dict(optimizer="muon", adam_b2=0.95, ema_warmup=False)
    settings = stages.choose(preset, optimiser | common, **changes)
    return stages.stage(preset, kind, parent, f"{kind}_objective", settings)


def teacher(preset: str, kind: str, settings: Json, **changes: Json) -> ConfigDict:
    """A stage that learns from the text: the shared settings, its own, then the preset's."""
    trunk = dict(size="B", **stages.sizes(), cond_width=128, dropout=0.1)
    shared = stages.choose(
        preset,
        dict(loss={}, network=trunk, sample=dict(num_steps=1024)),
        smoke=dict(
            steps=400,
            network=dict(size="XXS", cond_width=16, dropout=0.0),
            sample=dict(num_steps=32),
        ),
        quick=dict(
            **rates(0.036),
            steps=2000,
            batch_size=32,
            network=dict(size="XS", cond_width=32),
            sample=dict(num_steps=32),
        ),
        gpu=dict(steps=40_000, sample=dict(num_steps=128)),
        paper=recipe(1_000_000, 512, 3e-4),
    )
    shared["eval_steps"] = (4, shared["sample"]["num_steps"])
    return _stage(preset, kind, "", stages.merged(shared, settings), changes)


def student(preset: str, kind: str, parent: str, settings: Json, **changes: Json) -> ConfigDict:
    """The same for a stage that starts from `parent`."""
    shared = stages.choose(
        preset,
        dict(loss={}, sample=dict(num_steps=4), eval_steps=FEW_STEPS),
        smoke=dict(steps=120),
        gpu=dict(steps=20_000),
    )
    return _stage(preset, kind, parent, stages.merged(shared, settings), changes)
