"""The four presets, and the parts that experiment files are put together from.

    def get_config(preset="quick"):
        return presets.experiment(preset, presets.teacher, presets.online)

`smoke` is for tests, `quick` for a laptop, `gpu` for hours on one GPU, and `paper` is the paper.
Each built-in method has a function here, named after its kind: `presets.online(preset, ...)` is
`presets.stage(preset, "online", ...)`.

`shared.py` has the values that all stages share, `flows.py` has those of the flow methods, and
`baselines.py` has those of the baselines. `tasks.py` fits them to a task of one's own.
An experiment file may then change them, as `experiments/matching.py` does.
"""

import functools
from collections.abc import Callable

from ml_collections import ConfigDict

from fixedpoint_flow.presets import shared
from fixedpoint_flow.presets.shared import PRESETS, choose, chooser
from fixedpoint_flow.presets.stages import RECIPES, changed, stage
from fixedpoint_flow.presets.tasks import task
from fixedpoint_flow.support.errors import UserError

__all__ = [
    "PRESETS",
    "changed",
    "choose",
    "chooser",
    "experiment",
    "stage",
    "study",
    "task",
    *RECIPES,
]

Builder = Callable[[str], ConfigDict]


def __getattr__(name: str) -> Callable[..., ConfigDict]:
    if name not in RECIPES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    builder = functools.partial(stage, method=name)
    return functools.update_wrapper(builder, RECIPES[name], ("__name__", "__doc__"))


def __dir__() -> list[str]:
    return sorted(__all__)


def experiment(preset: str, *builders: Builder, **named: ConfigDict) -> ConfigDict:
    """Puts an experiment together. Each stage follows its parent, and the last is the goal.

    Args:
      preset: smoke, quick, gpu or paper.
      *builders: functions of this module, each of which adds the stage of its own name.
      **named: further stages, under names of your choice; and `study`, for a study's settings.

    Returns:
      The settings that an experiment file's `get_config` returns.
    """
    config = ConfigDict(shared.experiment(preset))
    if not all(map(callable, builders)):
        raise UserError("give a stage that is already built a name: experiment(preset, mine=stage)")
    sections = [*((build.__name__, build(preset)) for build in builders), *named.items()]
    config.stages = tuple(name for name, _ in sections if name != "study")
    for name, section in sections:
        if name in config:
            raise UserError(f"the experiment has two sections named {name}; give one another name")
        if not isinstance(section, ConfigDict | dict):
            raise UserError(
                f"{name} must be a stage's settings, as from presets.stage(preset, ...)"
            )
        config[name] = section
    return config


def study(preset: str, name: str, *builders: Builder, **settings: object) -> ConfigDict:
    """Puts together an experiment that ends in a study.

    Args:
      preset: smoke, quick, gpu or paper.
      name: the name of the study.
      *builders: the stages, as for `experiment`.
      **settings: the study's settings, which go under `study`.

    Returns:
      The settings that an experiment file's `get_config` returns.
    """
    config = experiment(preset, *builders, study=ConfigDict({"name": name, **settings}))
    config.eval.num_samples = chooser(preset)(16, 128, 256, 256)
    return config
