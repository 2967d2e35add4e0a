"""The four presets, and the parts that experiment files are put together from.

    def get_config(preset="quick"):
        return presets.experiment(preset, presets.teacher, presets.online)

`smoke` is for tests, `quick` for a laptop, `gpu` for hours on one GPU, and `paper` is the paper.
Each of our methods has a function of its kind's name here, which gives its stage in a preset.
"""

from collections.abc import Callable

from ml_collections import ConfigDict

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.data.latents import PAPER_ENCODER
from fixedpoint_flow.data.tokenizer import DISTILGPT2, GPT2
from fixedpoint_flow.methods.own import stage
from fixedpoint_flow.methods.registry import METHODS
from fixedpoint_flow.methods.stages import PRESETS, choose
from fixedpoint_flow.support.errors import UserError

__all__ = ["PRESETS", "choose", "chooser", "experiment", "stage", "study", *METHODS]
Builder = Callable[[str], ConfigDict]


def __getattr__(name: str) -> Callable[..., ConfigDict]:
    if name in METHODS and (builder := METHODS[name].stage):
        return builder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)


def chooser(preset: str) -> Callable[..., Tree]:
    """As `choose`, by position: picks from a value each for smoke, quick, gpu and paper."""
    choose(preset)
    return lambda *values: values[PRESETS.index(preset)]


def experiment(preset: str, *builders: Builder, **named: ConfigDict) -> ConfigDict:
    """The settings of an experiment. Each stage follows its parent, and the last is the goal.

    Args:
      preset: smoke, quick, gpu or paper.
      *builders: functions of this module, each of which adds the stage of its own name.
      **named: further stages, under names of your choice; and `study`, for a study's settings.
    """
    data = choose(
        preset,
        dict(column="text", unit="line", separator="", tokenizer=GPT2, end_token=""),
        smoke=dict(source="markov", length=16, packing="windows"),
        quick=dict(source="sotu-common", length=32, packing="windows"),
        gpu=dict(source="sotu", length=128, packing="wrapped"),
        paper=dict(source="hf:Skylion007/openwebtext", length=1024, packing="wrapped"),
    )
    compute = choose(
        preset,
        dict(accumulate=1, fsdp=False, remat=False, cpu_devices=1, fast_compile=False)
        | dict(log_every=100, checkpoint_every=1000, max_skipped=20),
        smoke=dict(fast_compile=True, log_every=10, checkpoint_every=250),
        quick=dict(cpu_devices=0, log_every=50),
    )
    scoring = choose(
        preset,
        dict(judge=PAPER_ENCODER, protocol="paper", seed=0, match_entropy=True, mauve=False),
        smoke=dict(num_samples=32, judge=""),
        quick=dict(num_samples=256, judge=DISTILGPT2, protocol="text"),
        gpu=dict(num_samples=512),
        paper=dict(num_samples=1024),
    )
    config = ConfigDict(dict(seed=0, precision="auto", data=data, compute=compute, eval=scoring))
    config.compute.watch = dict(times=10, samples=4, scored=0, wandb="")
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
    """An experiment that ends in the study `name`, whose `settings` stand under `study`."""
    config = experiment(preset, *builders, study=ConfigDict({"name": name, **settings}))
    common = dict(num_samples=256)
    config.eval.update(
        choose(preset, common, smoke=dict(num_samples=16), quick=dict(num_samples=128))
    )
    return config
