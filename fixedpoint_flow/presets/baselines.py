"""The presets of the baselines. Each function returns the stage of its name in one preset.

`paper` is each method's own recipe. The other presets use the optimiser and trunk size of the flow
methods. In `quick`, each baseline trains for as long on two cores as the flow teacher or student
does. The left-to-right model stops sooner, before it overfits.

`pick(a, b, c, d)` is a in `smoke`, b in `quick`, c in `gpu` and d in `paper`.
"""

from fixedpoint_flow.presets import shared
from fixedpoint_flow.presets.shared import choose, chooser, merged
from fixedpoint_flow.support.options import Json

_MUON = dict(optimizer="muon", adam_b2=0.95, ema_warmup=False)
_MORE_LONG_JUMPS = dict(loss=dict(full_jump_share=0.25, edge_share=0.3))


def _published(
    steps: int, batch_size: int, rate: float, warmup: int = 2500, **more: object
) -> Json:
    """Returns a baseline's `paper` settings: Adam at a constant learning rate, and EMA warm-up."""
    adam = dict(optimizer="adam", adam_b2=0.999, adam_rate=rate, ema_warmup=True)
    return dict(adam, steps=steps, batch_size=batch_size, warmup_share=warmup / steps) | more


def _rates(muon: float) -> Json:
    return dict(muon_rate=muon, adam_rate=muon / 2)


def _teacher(preset: str, settings: Json, **changes: Json) -> Json:
    """Builds a stage without a parent from shared values, then `settings`, then `changes`."""
    pick = chooser(preset)
    num_steps = pick(32, 32, 128, 1024)
    network = dict(
        size=pick("XXS", "XS", "B", "B"),
        **shared.unset_sizes(),
        cond_width=pick(16, 32, 128, 128),
        dropout=pick(0.0, 0.1, 0.1, 0.1),
        mixing=0,
        positions=False,
        tied=False,
    )
    usual = choose(
        preset,
        dict(_MUON, loss={}, network=network, sample=dict(num_steps=num_steps)),
        smoke=dict(steps=400),
        quick=dict(steps=2000, batch_size=32, **_rates(0.036)),
        gpu=dict(steps=40_000),
        paper=_published(1_000_000, 512, 3e-4),
    )
    own = choose(preset, merged(usual, settings), **changes)
    return shared.stage(preset, "", eval_steps=(4, num_steps), **own)


def _student(preset: str, parent: str, settings: Json, **changes: Json) -> Json:
    """Builds a student of `parent` from shared values, then `settings`, then `changes`."""
    usual = dict(_MUON, loss={}, sample=dict(num_steps=4), eval_steps=(1, 2, 4))
    usual = choose(preset, usual, smoke=dict(steps=120), gpu=dict(steps=20_000))
    return shared.stage(preset, parent, **choose(preset, merged(usual, settings), **changes))


def autoregressive(preset: str) -> Json:
    """Returns the stage that trains a left-to-right model on the text.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    settings = dict(network=dict(causal=True, shortlist=0), sample=dict(temperature=1.0))
    stage = _teacher(preset, settings)
    # It sees every token of a row unchanged, so it memorises a text far sooner than a flow does.
    limit = shared.epoch_limit(2.0, stage["steps"])
    return choose(preset, stage, quick=limit, gpu=limit)


def mdlm(preset: str) -> Json:
    """Returns the stage that trains MDLM on the text.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    quick = dict(muon_rate=0.008, adam_rate=0.016)
    return _teacher(preset, dict(sample=dict(temperature=1.0)), quick=quick)


def sdtt(preset: str) -> Json:
    """Returns the stage that distils MDLM by SDTT.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    pick = chooser(preset)
    settings = dict(
        rounds=pick(4, 4, 5, 7),
        loss=dict(grid=pick(32, 32, 128, 1024), true_level=False),
        sample=dict(temperature=1.0),
    )
    quick, paper = dict(steps=1680, **_rates(0.012)), _published(70_000, 128, 3e-4)
    return _student(preset, "mdlm", settings, quick=quick, paper=paper)


def duo(preset: str) -> Json:
    """Returns the stage that trains Duo on the text.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    settings = dict(
        loss=dict(curriculum_share=chooser(preset)(0.5, 0.25, 0.5, 0.5), temperature=1e-3),
        sample=dict(temperature=1.0, greedy_tail=False),
    )
    quick = dict(steps=1750, muon_rate=0.006, adam_rate=0.016, network=dict(dropout=0.0))
    return _teacher(preset, settings, quick=quick)


def dcd(preset: str) -> Json:
    """Returns the stage that distils Duo by DCD.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    pick = chooser(preset)
    settings = dict(
        rounds=pick(4, 4, 5, 5),
        loss=dict(grid=pick(64, 64, 256, 512)),
        sample=dict(temperature=1.0, greedy_tail=False),
    )
    paper = _published(50_000, 128, 6e-5, warmup=500, ema=0.999)
    return _student(preset, "duo", settings, quick=dict(steps=2000), paper=paper)


def _di4c(preset: str, parent: str, quick: Json, **sample: object) -> Json:
    pick = chooser(preset)
    settings = dict(
        batch_size=8,
        group_size=pick(4, 4, 1, 1),
        loss=dict(
            latents=pick(4, 4, 16, 16),
            grid=pick(16, 16, 128, 1024),
            threshold=pick(0.07, 0.07, 0.02, 0.02),
        ),
        sample=dict(sample, temperature=1.0),
    )
    paper = _published(20_000, 2, 3e-5, ema=0.0)
    return _student(preset, parent, settings, quick=quick, paper=paper)


def mdlm_di4c(preset: str) -> Json:
    """Returns the stage that distils SDTT's student by Di4C.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    return _di4c(preset, "sdtt", quick=dict(steps=700, **_rates(1e-3)))


def duo_di4c(preset: str) -> Json:
    """Returns the stage that distils DCD's student by Di4C.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    return _di4c(preset, "dcd", quick=dict(steps=630, **_rates(3e-4)), greedy_tail=False)


def flm(preset: str) -> Json:
    """Returns the stage that trains FLM on the text.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    settings = dict(network=dict(capped=True), sample=dict(noise_factor=1.0))
    return _teacher(preset, settings, quick=dict(steps=1550))


def fmlm(preset: str) -> Json:
    """Returns the stage that distils FLM into FMLM.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    settings = dict(
        loss=dict(diagonal_share=0.5, full_jump_share=1 / 32, edge_share=0.0),
        sample=dict(renoise=1.0, noise_factor=1.0),
    )
    quick = dict(_MORE_LONG_JUMPS, steps=1280, **_rates(0.001))
    paper = _published(1_000_000, 128, 3e-4, adam_b2=0.95)
    return _student(preset, "flm", settings, smoke=_MORE_LONG_JUMPS, quick=quick, paper=paper)


def dfm(preset: str) -> Json:
    """Returns DFM's first stage, which trains on the text with s = t.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    settings = dict(network=dict(capped=True, plain_time=True), sample=dict(noise_factor=1.0))
    return _teacher(preset, settings, quick=dict(steps=1550))


def _dfm_jumps(preset: str, loss: Json, **changes: Json) -> Json:
    settings = dict(loss=loss, sample=dict(renoise=0.0, noise_factor=1.0))
    return _student(preset, "dfm", settings, paper=_published(100_000, 512, 3e-4), **changes)


def dfm_psd(preset: str) -> Json:
    """Returns DFM's second stage, by progressive self-distillation.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    loss = dict(full_jump_share=1 / 32, edge_share=0.0)
    quick = dict(_MORE_LONG_JUMPS, steps=1280, **_rates(0.001))
    return _dfm_jumps(preset, loss, smoke=_MORE_LONG_JUMPS, quick=quick)


def dfm_esd(preset: str) -> Json:
    """Returns DFM's second stage, by Eulerian self-distillation.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    return _dfm_jumps(preset, {}, quick=dict(steps=1440, **_rates(0.001)))


RECIPES = (
    autoregressive,
    mdlm,
    sdtt,
    mdlm_di4c,
    duo,
    dcd,
    duo_di4c,
    flm,
    fmlm,
    dfm,
    dfm_psd,
    dfm_esd,
)
