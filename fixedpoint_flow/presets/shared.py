"""The values that all experiments and stages share.

In this folder `pick(a, b, c, d)` is a in `smoke`, b in `quick`, c in `gpu` and d in `paper`.
"""

from collections.abc import Callable, Mapping

from ml_collections.config_dict import placeholder

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.data.tokenizer import DISTILGPT2, GPT2
from fixedpoint_flow.spaces.base import PAPER_ENCODER, PAPER_MEAN, PAPER_STD
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.tasks.base import BLANKS

PRESETS = ("smoke", "quick", "gpu", "paper")
PAPER_STEPS = 5 * (9_737_184 // 512)
"""The most updates of a stage in `paper`. As in the authors' code, five epochs end it sooner."""

_PAPER_EPOCHS, _GPU_EPOCHS = 5.0, 30.0


def merged(old: Json, new: Json) -> Json:
    """Overlays settings, section by section.

    Args:
      old: nested settings.
      new: the values that change.

    Returns:
      A new dict. Neither argument is changed.
    """
    both = (k for k, v in new.items() if isinstance(v, Mapping) and isinstance(old.get(k), Mapping))
    return {**old, **new, **{name: merged(old[name], new[name]) for name in both}}


def choose(preset: str, common: Json | None = None, /, **changes: Json) -> Json:
    """Picks settings by the name of a preset.

    Args:
      preset: smoke, quick, gpu or paper.
      common: the settings of every preset.
      **changes: under a preset's name, the settings in which it differs.

    Returns:
      `common`, with this preset's changes.

    >>> choose("smoke", {"steps": 1000, "ema": 0.99}, smoke={"steps": 10})
    {'steps': 10, 'ema': 0.99}
    """
    for name in (preset, *changes):
        if name not in PRESETS:
            raise UserError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return merged(common or {}, changes.get(preset, {}))


def chooser(preset: str) -> Callable[..., Tree]:
    """Picks values by the position of a preset.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      A function of four values, one for each preset in that order, which returns this preset's.

    >>> chooser("quick")(10, 100, 1000, 10_000)
    100
    """
    choose(preset)
    return lambda *values: values[PRESETS.index(preset)]


def experiment(preset: str) -> Json:
    """Returns the settings of an experiment, without its stages.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The `seed`, the `precision`, and the sections `data`, `compute` and `eval`.
    """
    pick = chooser(preset)
    return dict(
        seed=0,
        precision="auto",
        data=dict(
            source=pick("markov", "sotu-common", "sotu", "hf:Skylion007/openwebtext"),
            length=pick(16, 32, 128, 1024),
            packing=pick("windows", "windows", "wrapped", "wrapped"),
            split=pick("auto", "auto", "auto", "end"),
            tokenizer=GPT2,
            column="text",
            target_column="",
            target_source="",
            validation="",
            validation_target="",
            test="",
            test_target="",
            drop_long=False,
            blanks=BLANKS,
            unit="line",
            separator="",
            end_token="",
        ),
        compute=dict(
            cpu_devices=pick(1, 0, 1, 1),
            fast_compile=pick(True, False, False, False),
            log_every=pick(10, 50, 100, 100),
            checkpoint_every=pick(250, 1000, 1000, 1000),
            accumulate=1,
            fsdp=False,
            remat=False,
            max_skipped=20,
            watch=dict(times=10, samples=4, scored=0, wandb=""),
        ),
        eval=dict(
            judge=pick("", DISTILGPT2, PAPER_ENCODER, PAPER_ENCODER),
            protocol=pick("paper", "text", "paper", "paper"),
            num_samples=pick(32, 256, 512, 1024),
            seed=0,
            held_out="validation",
            sol_slices=pick((256, 32), (256, 32), (256, 32), (1024, 1024)),
            match_entropy=pick(True, False, True, True),
            mauve=False,
            use_judge=placeholder(bool),
            rank_by="",
            language="",
            timed=0,
        ),
    )


def stage(preset: str, parent: str, **settings: Tree) -> Json:
    """Adds the batch, the optimiser and the limit on epochs to a stage's own settings.

    Args:
      preset: smoke, quick, gpu or paper.
      parent: the stage's usual teacher; empty for one that learns from the text alone.
      **settings: its own settings, which take the place of shared ones.

    Returns:
      The stage's section, without its `kind` and `objective`.
    """
    pick = chooser(preset)
    shared = dict(
        parent=parent,
        run="",
        init="",
        seed=placeholder(int),
        epochs=placeholder(float),
        batch_size=pick(32, 64, 128, 512),
        group_size=pick(4, 8, 16, 16),
        reuse=1,
        muon_rate=pick(0.02, 0.012, 2e-3, 2e-3),
        adam_rate=pick(0.02, 4e-3, 1e-3, 2e-3),
        warmup_share=pick(0.05, 0.02, 0.02, 0.1),
        decay_share=pick(0.6, 0.6, 0.3, 0.0),
        clip_norm=1.0,
        ema=pick(0.9, 0.98, 0.999, 0.9999),
        decoder_share=0.2,
        decoder_noise=pick(0.5, 1.5, 5.0, 5.0),
    )
    of_a_teacher = dict(full_vocabulary=pick(False, False, True, True))
    of_a_student = dict(
        batch_size=pick(32, 32, 128, 512),
        muon_rate=pick(0.01, 0.004, 1e-3, 2e-3),
        adam_rate=pick(0.01, 2e-3, 5e-4, 2e-3),
        decoder_share=0.1,
        network=dict(size=placeholder(str), **unset_sizes(), mlp_width=placeholder(int)),
    )
    if preset == "gpu" and "steps" in settings:
        shared |= epoch_limit(_GPU_EPOCHS, settings["steps"])
    if preset == "paper" and settings.get("steps") == PAPER_STEPS:
        shared |= epoch_limit(_PAPER_EPOCHS, PAPER_STEPS)
    return shared | (of_a_student if parent else of_a_teacher) | settings


def epoch_limit(epochs: float, steps: int) -> Json:
    """Limits the length of a stage.

    Args:
      epochs: the most passes over the training data.
      steps: the value of the stage's `steps` for which the limit applies.

    Returns:
      The setting `epoch_limit`.
    """
    return {"epoch_limit": {"epochs": epochs, "if_steps": steps}}


def unset_sizes() -> Json:
    """Returns the keys of a `network` that override its named size, all unset."""
    return {name: placeholder(int) for name in ("depth", "width", "heads")}


def latent_space(preset: str) -> Json:
    """Returns the latent space and noise schedule of a stage without a parent.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The sections `latents` and `flow`.
    """
    pick, is_paper = chooser(preset), preset == "paper"
    latents = dict(
        kind=pick("random", "table", "contextual", "contextual"),
        encoder=pick(GPT2, DISTILGPT2, GPT2, PAPER_ENCODER),
        dim=pick(8, 32, 32, 32),
        mean=PAPER_MEAN if is_paper else placeholder(float),
        std=PAPER_STD if is_paper else placeholder(float),
    )
    flow = dict(
        noise_scale=pick(1.0, 1.0, 2.0, 2.0),
        time_loc=pick(-0.25, -0.75, -1.5, -1.5),
        time_scale=pick(0.8, 0.6, 0.8, 0.8),
        warp=pick(False, True, False, False),
        guidance_min=0.5,
        guidance_max=5.0,
    )
    return dict(latents=latents, flow=flow)


def token_posterior(preset: str) -> Json:
    """Returns the settings in which a teacher of few tokens differs from a teacher of text.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The changes to `latents`, `flow` and `network`, for random latents and the posterior head.
    """
    flow = latent_space("smoke" if preset == "smoke" else "quick")["flow"]
    return dict(
        latents=dict(kind="random", dim=chooser(preset)(8, 16, 32, 32)),
        flow=choose(preset, flow, quick=dict(time_loc=-1.5, time_scale=0.8)),
        network=dict(decoder="posterior", window=2),
    )


def elf_network(preset: str) -> Json:
    """Returns the settings of an ELF network.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The section `network`.
    """
    pick = chooser(preset)
    return dict(
        size=pick("XXS", "XS", "B", "B"),
        **unset_sizes(),
        mlp_width=pick(0, 192, 0, 0),
        bottleneck=pick(16, 64, 128, 128),
        decoder=pick("head", "nearest", "head", "head"),
        prior_weight=pick(0.0, 1.0, 0.0, 0.0),
        time_tokens=pick(4, 2, 4, 4),
        guidance_tokens=pick(4, 1, 4, 4),
        mode_tokens=pick(4, 0, 4, 4),
        broadcast=pick(False, True, False, False),
        time_scale=pick(1.0, 10.0, 1.0, 1.0),
        embed_std=pick(0.12, 0.12, 0.02, 0.02),
        window=0,
        mixing=0,
        positions=False,
        tied=False,
        reads_evidence=False,
        reads_tokens=False,
        shortlist=0,
    )
