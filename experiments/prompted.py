"""The best chain, trained to continue a prompt and to fill a gap. See docs/prompts.md.

python -m fixedpoint_flow.main --config=experiments/prompted.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets


def get_config(preset: str = "quick") -> ConfigDict:
    best = configs.read(f"matching:{preset}")
    # The contextual latents of a suffix would give away the gap before it.
    masks = ("prefix",) if best.teacher.latents.kind == "contextual" else ("prefix", "gap")
    best.teacher.prompts = dict(masks=masks, share=0.5, drop=0.0)
    best.online.prompt_guidance = best.matching.prompt_guidance = 1.0
    stages = dict(teacher=best.teacher, online=best.online, prompted=best.matching)
    return presets.experiment(preset, **stages)
