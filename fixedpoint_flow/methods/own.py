"""The settings of a stage that has a user's method or network."""

from ml_collections import ConfigDict

from fixedpoint_flow.methods import registry, stages
from fixedpoint_flow.methods.base import Auxiliary, Method
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.models.family import Family
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json


def _auxiliary(method: Method, auxiliary: Auxiliary, student: ConfigDict) -> Json:
    return dict(
        muon_rate=student.muon_rate,
        adam_rate=student.adam_rate,
        updates=1,
        head_start=0,
        loss=options.defaults(method.loss_options(auxiliary.loss)),
        network=options.defaults(auxiliary.family.options) if auxiliary.family else {},
    )


def _of_method(preset: str, method: Method, parent: str) -> ConfigDict:
    sample = options.defaults(method.sampler.options)
    common = dict(
        method=method,
        steps=stages.PAPER_STEPS,
        rounds=1,
        loss=options.defaults(method.loss_options(method.loss)),
        sample=sample,
        eval_steps=tuple(sorted({1, 2, 4, sample.setdefault("num_steps", 4)})),
    )
    if not parent:
        common |= dict(network=stages.elf_network(preset), **stages.latent_space(preset))
    settings = stages.choose(
        preset, common, smoke=dict(steps=200), quick=dict(steps=2000), gpu=dict(steps=20_000)
    )
    config = stages.stage(preset, method.kind, parent, next(iter(method.losses)), settings)
    for auxiliary in method.auxiliaries:
        if auxiliary.name in config:
            raise UserError(f"an Auxiliary cannot be named {auxiliary.name}, a key of every stage")
        config[auxiliary.name] = _auxiliary(method, auxiliary, config)
    return config


def _use_family(config: ConfigDict, family: Family) -> None:
    """Such a network decodes by a table, so contextual latents give way to one."""
    config.family, config.network = family, options.defaults(family.options)
    if family.model.inner_latents:
        for name in {"latents", "flow"} & set(config):
            del config[name]
    elif "latents" in config and config.latents.kind == "contextual":
        for name, section in stages.latent_space("quick").items():
            config[name] = section
    if not family.model.control and "guidance" in config.sample:
        del config.sample["guidance"]


def stage(
    preset: str,
    method: Method | str,
    *,
    parent: str = "",
    family: Family | None = None,
    **settings: object,
) -> ConfigDict:
    """A stage's settings: the preset's, the defaults in the method's signatures, then `settings`.

    Args:
      preset: smoke, quick, gpu or paper.
      method: a `Method` of your own, or the kind of one of ours.
      parent: the stage that is its teacher. One of our students has its usual parent by default.
      family: a network of your own, in place of the method's or the teacher's.
      **settings: keys of the stage. A section such as `loss` need hold only what changes.
    """
    if isinstance(method, str):
        method = registry.find(method, "a stage's method")
    if registry.is_ours(method) and method.stage:
        config = method.stage(preset)
        config.parent = parent or config.parent
    else:
        config, family = _of_method(preset, method, parent), family or method.family
    if family not in (None, ELF):
        _use_family(config, family)
    if unknown := [name for name in settings if name not in config]:
        raise UserError(f"a stage has no key {unknown[0]}; it has {', '.join(config)}")
    with config.ignore_type():
        config.update(settings)
    return config
