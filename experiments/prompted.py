"""The best pipeline, trained to continue a prompt and to fill a gap. See docs/prompts.md.

python -m fixedpoint_flow.main --config=experiments/prompted.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    best = configs.read(f"matching:{preset}")
    # The contextual latents of a suffix would give away the gap before it.
    masks = ("prefix",) if best.teacher.latents.kind == "contextual" else ("prefix", "gap")
    best.teacher.prompts = dict(masks=masks, share=0.5, drop=0.0)
    best.online.prompt_guidance = best.matching.prompt_guidance = 1.0
    if preset == "smoke":  # Enough to meet the Markov chain's own laws.
        best.teacher.update(steps=1500, flow=dict(time_loc=-0.75, warp=True))
        best.teacher.network.update(broadcast=True, time_scale=10.0)
        best.online.update(steps=400, loss=dict(edge_share=0.3))
        best.matching.update(steps=200, loss=dict(temperature=1.0))
    if preset == "quick":
        best.teacher.steps, best.matching.steps = 2800, 840
    stages = dict(teacher=best.teacher, online=best.online, prompted=best.matching)
    return presets.experiment(preset, **stages)
