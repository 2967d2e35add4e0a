"""Table 1: the seven few-step baselines beside FMLM*, matching and a left-to-right model.

python -m fixedpoint_flow.main --config=experiments/baselines.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets

TEACHERS = ("autoregressive", "mdlm", "duo", "flm", "dfm")
STUDENTS = ("sdtt", "dcd", "mdlm_di4c", "duo_di4c", "fmlm", "dfm_psd", "dfm_esd")


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    ours = configs.read(f"matching:{preset}")
    if preset == "gpu":  # The network of matching.py is smaller than the baselines'.
        ours = presets.experiment(preset, presets.teacher, presets.online, presets.matching)
    stages = {name: presets.stage(preset, name) for name in TEACHERS}
    students = {name: presets.stage(preset, name) for name in STUDENTS}
    stages |= dict(teacher=ours.teacher, online=ours.online)
    if preset == "quick":
        ours.teacher.steps = 2000  # The time that the other teachers get.
        # Every student gets the same time, so one that has two stages shares it between them.
        stages["warm_up"], ours.matching.parent = ours.online, "warm_up"
        stages["online"] = ours.online.copy_and_resolve_references()
        stages["online"].update(steps=1800, eval_steps=(1, 2, 4))
        for name in ("mdlm_di4c", "duo_di4c"):
            parent, half = students[name].parent, f"{students[name].parent}_half"
            stages[half] = presets.stage(preset, parent, steps=students[parent].steps // 2)
            students[name].parent = half
    models = (*TEACHERS, "teacher", *STUDENTS, "online", "matching")
    study = ConfigDict(
        dict(name="baselines", models=models, trials=presets.chooser(preset)(0, 12, 12, 12))
    )
    config = presets.experiment(preset, **stages, **students, matching=ours.matching, study=study)
    if preset == "quick":
        config.eval.num_samples = 128
    return config
