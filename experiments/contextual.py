"""ELF on the paper's own latent path: a frozen GPT-2's last states, and the decoder head.

The gpu and paper presets take that path already. This file takes it on a laptop, with distilgpt2.
Its `smoke` is a short `quick`, and downloads distilgpt2.

python -m fixedpoint_flow.main --config=experiments/contextual.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    if preset not in ("smoke", "quick"):
        return presets.experiment(preset, presets.teacher)
    config = presets.experiment("quick", presets.teacher)
    config.compute.update(cpu_devices=1, checkpoint_every=200)
    teacher, paper = config.teacher, presets.teacher("paper")
    teacher.update(steps=800, group_size=16, reuse=2, eval_steps=(4, 32))
    teacher.update(decoder_share=0.5, decoder_noise=1.0, flow=paper.flow)
    teacher.latents.kind = "contextual"
    teacher.network.update(depth=2, width=192, heads=4, mlp_width=256, bottleneck=192)
    teacher.network.update(mode_tokens=1, decoder="head", prior_weight=0.0)
    if preset == "smoke":
        teacher.update(steps=3, batch_size=16, eval_steps=(1,))
        config.eval.num_samples = 4
    return config
