"""The settings that stages share, in each preset."""

from collections.abc import Mapping

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from fixedpoint_flow.data import latents
from fixedpoint_flow.data.tokenizer import DISTILGPT2, GPT2
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

PRESETS = ("smoke", "quick", "gpu", "paper")
PAPER_STEPS = 5 * (9_737_184 // 512)
"""The most updates of a stage in `paper`. As in the authors' code, five epochs end it sooner."""

_PAPER_EPOCHS, _GPU_EPOCHS = 5.0, 30.0


def merged(old: Json, new: Json) -> Json:
    """`old` with the values of `new`, section by section."""
    both = (k for k, v in new.items() if isinstance(v, Mapping) and isinstance(old.get(k), Mapping))
    return {**old, **new, **{name: merged(old[name], new[name]) for name in both}}


def choose(preset: str, common: Json | None = None, /, **changes: Json) -> Json:
    """`common`, with the changes that stand under this preset's name.

    >>> choose("smoke", {"steps": 1000, "ema": 0.99}, smoke={"steps": 10})
    {'steps': 10, 'ema': 0.99}
    """
    for name in (preset, *changes):
        if name not in PRESETS:
            raise UserError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return merged(common or {}, changes.get(preset, {}))


def sizes(*more: str) -> Json:
    """The keys of a `network` that override its named size, all unset."""
    return {name: placeholder(int) for name in ("depth", "width", "heads", *more)}


def _training(preset: str, is_student: bool) -> Json:
    paper = dict(
        batch_size=512,
        group_size=16,
        reuse=1,
        muon_rate=2e-3,
        adam_rate=2e-3,
        warmup_share=0.1,
        decay_share=0.0,
        clip_norm=1.0,
        ema=0.9999,
        decoder_share=0.2,
        decoder_noise=5.0,
    )
    batch = choose(
        preset,
        smoke=dict(batch_size=32, group_size=4, decoder_noise=0.5),
        quick=dict(batch_size=64, group_size=8, decoder_noise=1.5),
        gpu=dict(batch_size=128),
    )
    optimiser = choose(
        preset,
        smoke=dict(muon_rate=0.02, adam_rate=0.02, warmup_share=0.05, decay_share=0.6, ema=0.9),
        quick=dict(muon_rate=0.012, adam_rate=4e-3, warmup_share=0.02, decay_share=0.6, ema=0.98),
        gpu=dict(adam_rate=1e-3, warmup_share=0.02, decay_share=0.3, ema=0.999),
    )
    student = choose(
        preset,
        dict(decoder_share=0.1),
        smoke=dict(muon_rate=0.01, adam_rate=0.01),
        quick=dict(batch_size=32, muon_rate=0.004, adam_rate=2e-3),
        gpu=dict(muon_rate=1e-3, adam_rate=5e-4),
    )
    return paper | batch | optimiser | (student if is_student else {})


def epoch_limit(epochs: float, steps: int) -> Json:
    """The setting that ends a stage after so many epochs, as long as its `steps` are these."""
    return {"epoch_limit": {"epochs": epochs, "if_steps": steps}}


def stage(preset: str, kind: str, parent: str, objective: object, settings: Json) -> ConfigDict:
    """A stage's section: the preset's batch and optimiser, then `settings`."""
    common = dict(kind=kind, parent=parent, objective=objective, run="", init="")
    common |= dict(seed=placeholder(int), epochs=placeholder(float))
    common |= _training(preset, bool(parent))
    if preset == "gpu" and "steps" in settings:
        common |= epoch_limit(_GPU_EPOCHS, settings["steps"])
    if preset == "paper" and settings.get("steps") == PAPER_STEPS:
        common |= epoch_limit(_PAPER_EPOCHS, PAPER_STEPS)
    if parent:
        common["network"] = dict(size=placeholder(str), **sizes("mlp_width"))
    else:
        common["full_vocabulary"] = preset in ("gpu", "paper")
    return ConfigDict(common | settings)


def flow_sampling(preset: str, **settings: object) -> Json:
    """The `sample` of a model that follows a flow."""
    solve = dict(max_evals=1, solver="picard", tol=placeholder(float))
    common = dict(
        num_steps=32, guidance=3.0, random_grid=True, noise_factor=1.0, **solve, **settings
    )
    return choose(preset, common, smoke=dict(random_grid=False))


def latent_space(preset: str) -> Json:
    """The `latents` and `flow` of a stage without a parent."""
    unset = dict(mean=placeholder(float), std=placeholder(float))
    space = choose(
        preset,
        dict(kind="contextual", encoder=GPT2, dim=32, **unset),
        smoke=dict(kind="random", dim=8),
        quick=dict(kind="table", encoder=DISTILGPT2),
        paper=dict(encoder=latents.PAPER_ENCODER, mean=latents.PAPER_MEAN, std=latents.PAPER_STD),
    )
    flow = choose(
        preset,
        dict(noise_scale=2.0, time_loc=-1.5, time_scale=0.8, warp=False),
        smoke=dict(noise_scale=1.0, time_loc=-0.25),
        quick=dict(noise_scale=1.0, time_loc=-0.75, time_scale=0.6, warp=True),
    )
    return dict(latents=space, flow=dict(flow, guidance_min=0.5, guidance_max=5.0))


def elf_network(preset: str) -> Json:
    """The `network` of an ELF."""
    trunk = choose(
        preset,
        dict(size="B", **sizes(), mlp_width=0, bottleneck=128, decoder="head", prior_weight=0.0),
        smoke=dict(size="XXS", bottleneck=16),
        quick=dict(size="XS", mlp_width=192, bottleneck=64, decoder="nearest", prior_weight=1.0),
    )
    prefix = choose(
        preset,
        dict(time_tokens=4, guidance_tokens=4, mode_tokens=4, broadcast=False, window=0),
        quick=dict(time_tokens=2, guidance_tokens=1, mode_tokens=0, broadcast=True),
    )
    embedders = choose(
        preset,
        dict(time_scale=1.0, embed_std=0.02),
        smoke=dict(embed_std=0.12),
        quick=dict(time_scale=10.0, embed_std=0.12),
    )
    return trunk | prefix | embedders | dict(shortlist=0)
