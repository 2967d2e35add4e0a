"""ELF on the states of T5-small's encoder, as in the original ELF, then FMLM*: docs/pretrained.md.

`smoke` and `quick` are `contextual.py` with this encoder, and train no student.

python -m fixedpoint_flow.main --config=experiments/elf_t5.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets

T5 = "google-t5/t5-small"


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    is_small = presets.chooser(preset)(True, True, False, False)
    config = configs.read(f"{'contextual' if is_small else 'online'}:{preset}")
    config.data.tokenizer = T5
    config.teacher.latents.update(encoder=T5, mean=None, std=None)
    return config
