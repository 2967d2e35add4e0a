"""The presets of the flow methods. Each function returns the stage of its name in one preset.

`pick(a, b, c, d)` is a in `smoke`, b in `quick`, c in `gpu` and d in `paper`.
"""

from ml_collections.config_dict import placeholder

from fixedpoint_flow.core.search import PATIENCE, SURE
from fixedpoint_flow.presets import shared
from fixedpoint_flow.presets.shared import PAPER_STEPS, chooser
from fixedpoint_flow.support.options import Json


def _flow_sampler(preset: str, churn: float, warm_start: bool) -> Json:
    return dict(
        num_steps=32,
        guidance=3.0,
        churn=churn,
        warm_start=warm_start,
        random_grid=preset != "smoke",
        noise_factor=1.0,
        max_evals=1,
        solver="picard",
        tol=placeholder(float),
    )


def teacher(preset: str) -> Json:
    """Returns the stage that trains ELF on the text.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    pick = chooser(preset)
    return shared.stage(
        preset,
        parent="",
        steps=pick(500, 3200, 40_000, PAPER_STEPS),
        loss=dict(self_cond_share=0.5, plain=False, calls=2, start_share=0.0),
        network=shared.elf_network(preset),
        **shared.latent_space(preset),
        sample=_flow_sampler(preset, churn=pick(0.0, 0.05, 1.5, 1.5), warm_start=True),
        eval_steps=(1, 2, 4, 32),
    )


def search(preset: str) -> Json:
    """Returns the stage that trains ELF to answer questions that have one right answer.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    changes = dict(
        shared.token_posterior(preset),
        loss=dict(plain=True, calls=3, start_share=0.75),
        eval_steps=(1, 2, 4, 8, 16),
    )
    sample = dict(num_steps=16, sure=SURE, patience=PATIENCE, solver="picard")
    return shared.merged(teacher(preset), changes) | dict(latents=changes["latents"], sample=sample)


def elf_star(preset: str) -> Json:
    """Returns the stage that distils the teacher's fixed point into one call of ELF*.

    Its `objective` is "cdeq", "regression" or "cross_entropy".

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    pick = chooser(preset)
    return shared.stage(
        preset,
        parent="teacher",
        steps=pick(60, 1000, 10_000, PAPER_STEPS),
        loss=dict(
            max_evals=pick(6, 20, 20, 20),
            solver="anderson",
            cold_share=0.25,
            snap_share=0.1,
            local_weight=0.2,
        ),
        sample=_flow_sampler(preset, churn=pick(0.0, 0.05, 0.0, 0.0), warm_start=False),
        eval_steps=(32,),
    )


def _flow_map(preset: str, parent: str, max_evals: int, diagonal_share: float) -> Json:
    pick = chooser(preset)
    return shared.stage(
        preset,
        parent=parent,
        steps=pick(200, 3000, 20_000, PAPER_STEPS),
        loss=dict(
            max_evals=max_evals,
            diagonal_share=diagonal_share,
            full_jump_share=pick(0.25, 0.25, 1 / 32, 1 / 32),
            edge_share=pick(0.0, 0.3, 0.0, 0.0),
            solver="picard",
            tol=placeholder(float),
            student_start=False,
        ),
        sample=dict(
            num_steps=4,
            guidance=pick(3.0, 3.0, 5.0, 5.0),
            renoise=pick(0.0, 0.0, 1.0, 1.0),
            renoise_two_steps=pick(placeholder(float), placeholder(float), 0.75, 0.75),
            temperature=1.0,
            noise_factor=1.0,
        ),
        eval_steps=(1, 2, 4),
    )


def offline(preset: str) -> Json:
    """Returns the stage that distils FMLM* from one call of ELF*.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    return _flow_map(preset, "elf_star", max_evals=1, diagonal_share=0.4)


def online(preset: str) -> Json:
    """Returns the stage that distils FMLM* from a teacher that is iterated during training.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    pick = chooser(preset)
    return _flow_map(preset, "teacher", max_evals=8, diagonal_share=pick(0.5, 0.4, 0.5, 0.5))


def matching(preset: str) -> Json:
    """Returns the stage that tunes a flow map towards its teacher by distribution matching.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    pick = chooser(preset)
    return shared.stage(
        preset,
        parent="online",
        steps=pick(100, 600, 9000, 9000),
        group_size=pick(8, 8, 16, 16),
        muon_rate=pick(1e-3, 2.5e-3, 5e-5, 5e-5),
        adam_rate=pick(5e-4, 1.25e-3, 2.5e-5, 2.5e-5),
        warmup_share=0.01,
        decay_share=0.6,
        ema=pick(0.9, 0.98, 0.999, 0.999),
        loss=dict(max_evals=2, temperature=1.0, rarity=1.0, frequency_penalty=0.0, min_scale=0.1),
        critic=dict(
            muon_rate=pick(6e-3, 6e-3, 3e-4, 3e-4),
            adam_rate=pick(3e-3, 3e-3, 1.5e-4, 1.5e-4),
            head_start=pick(30, 30, 200, 200),
            updates=1,
            loss={},
            network={},
        ),
        sample=dict(num_steps=4, guidance=3.0, temperature=1.0, noise_factor=1.0),
        eval_steps=(1, 2, 4),
    )


def token_matching(preset: str) -> Json:
    """Returns the stage that distils a teacher with the posterior head by token matching.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    quick = dict(steps=1000, muon_rate=2e-3, adam_rate=7e-4, critic=dict(adam_rate=2e-3))
    return shared.choose(preset, matching(preset), quick=quick) | dict(
        parent="teacher",
        loss=dict(max_evals=2, time_shift=0.25),
        sample=dict(num_steps=4, temperature=1.0, noise_factor=1.0),
    )


def langflow(preset: str) -> Json:
    """Returns the stage that trains LangFlow and its table on the text, by cross-entropy.

    Args:
      preset: smoke, quick, gpu or paper.

    Returns:
      The stage's settings.
    """
    pick = chooser(preset)
    num_steps = pick(8, 32, 64, 64)
    network = dict(size=pick("XXS", "XS", "B", "B"), cond_width=pick(16, 64, 128, 128))
    return shared.stage(
        preset,
        parent="",
        steps=pick(200, 1500, 40_000, PAPER_STEPS),
        loss=dict(self_cond_share=0.5),
        network=shared.choose(
            preset, shared.unset_sizes() | network, quick=dict(width=64, heads=2)
        ),
        flow=dict(
            noise_scale=1.0, times="gumbel", time_loc=pick(2.2, 2.0, 4.723, 4.723), time_scale=0.852
        ),
        sample=dict(num_steps=num_steps, temperature=1.0, warm_start=True, max_evals=1),
        eval_steps=(1, 2, 4, num_steps),
    )


RECIPES = (teacher, search, elf_star, offline, online, matching, token_matching, langflow)
