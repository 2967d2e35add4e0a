"""A flow teacher, its students and MDLM, which start from distilroberta: see docs/pretrained.md.

Every preset downloads the base model, which is 330 MB. A run stores only its low-rank updates.

python -m fixedpoint_flow.main --config=experiments/from_masked_lm.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets
from fixedpoint_flow.models.masked_lm import MASKED_LM_FLOW, MASKED_LM_TOKENS
from fixedpoint_flow.networks.adapters import DISTILROBERTA


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    pick = presets.chooser(preset)
    shared = dict(batch_size=pick(4, 16, 128, 128), group_size=pick(4, 8, 8, 8), optimizer="adam")
    of_teachers = dict(steps=pick(2, 1000, 20_000, 100_000), adam_rate=2e-3, full_vocabulary=True)
    of_students = dict(steps=pick(2, 300, 5000, 20_000), adam_rate=1e-3, eval_steps=(1, 2, 4))
    stages = dict(
        mdlm=presets.mdlm("quick", family=MASKED_LM_TOKENS),
        teacher=presets.teacher("quick", family=MASKED_LM_FLOW),
        online=presets.online("quick", loss=dict(max_evals=2), sample=dict(renoise=1.0)),
    )
    for stage in stages.values():
        stage.update(shared | (of_students if stage.parent else of_teachers))
        stage.eval_steps = (2,) if preset == "smoke" else stage.eval_steps
    stages["teacher"].latents.encoder = DISTILROBERTA
    stages["teacher"].sample.update(num_steps=16, temperature=1.0)
    config = presets.experiment("quick", **stages)
    config.data.update(source="sotu", tokenizer=DISTILROBERTA, length=pick(8, 32, 128, 128))
    config.compute.cpu_devices, config.eval.num_samples = 1, pick(4, 96, 512, 512)
    return config
