"""Making the settings of one stage: a recipe, with any loss, sampler or network of a user's."""

from collections.abc import Callable

from ml_collections import ConfigDict

from fixedpoint_flow import configs
from fixedpoint_flow.heads import base as heads
from fixedpoint_flow.methods import registry, two_steps
from fixedpoint_flow.methods.base import LossFunction, Method, Sampler
from fixedpoint_flow.models.base import Family
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.presets import baselines, flows, shared
from fixedpoint_flow.spaces.base import Space
from fixedpoint_flow.support import kinds, options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

RECIPES: dict[str, Callable[[str], Json]] = {
    recipe.__name__: recipe for recipe in (*flows.RECIPES, *baselines.RECIPES)
}
FIRST_TEACHER, MAIN_STUDENT = "teacher", "online"
"""The kinds of the paper's main pipeline: ELF, and the FMLM* that is distilled from it online."""


def _plain_recipe(preset: str, method: Method, parent: str) -> Json:
    """Returns generic settings for a method that names no built-in recipe."""
    num_steps = options.defaults(method.sampler.options).get("num_steps", 4)
    network = dict(network=shared.elf_network(preset), **shared.latent_space(preset))
    return shared.stage(
        preset,
        parent,
        steps=shared.chooser(preset)(200, 2000, 20_000, shared.PAPER_STEPS),
        rounds=1,
        loss={},
        sample=dict(num_steps=num_steps),
        eval_steps=tuple(sorted({1, 2, 4, num_steps})),
        **({} if parent else network),
    )


def _loss_section(method: Method, loss: LossFunction, inherited: Json) -> Json:
    """Returns the defaults of a loss's keywords, overridden by inherited options that it takes."""
    known = method.loss_options(loss)
    own = {name: known[name] for name in options.of(loss) if name in known}
    taken = {k: v for k, v in inherited.items() if k in known or options.takes_any(loss)}
    return options.defaults(own) | taken


def _for_own_method(section: Json, method: Method, baseline: Method | None) -> Json:
    """Fits a recipe to the losses, the sampler and the auxiliary networks of a user's method."""
    inherited = {a.name: section.pop(a.name) for a in (baseline.auxiliaries if baseline else ())}
    for auxiliary in method.auxiliaries:
        if auxiliary.name in section:
            raise UserError(f"an Auxiliary cannot be named {auxiliary.name}, a key of every stage")
        rates = {name: section[name] for name in ("muon_rate", "adam_rate")}
        usual = inherited.get(auxiliary.name, dict(rates, updates=1, head_start=0, loss={}))
        section[auxiliary.name] = usual | dict(
            loss=_loss_section(method, auxiliary.loss, usual["loss"]),
            network=options.defaults(auxiliary.family.options) if auxiliary.family else {},
        )
    known = {*method.sampler.options, *heads.all_controls()}
    sample = {k: v for k, v in section["sample"].items() if two_steps.option_of(k) in known}
    return section | dict(
        method=method,
        loss=_loss_section(method, method.loss, section["loss"]),
        sample=options.defaults(method.sampler.options) | sample,
    )


def _for_own_family(section: Json, family: Family) -> Json:
    """Fits a recipe to a user's family.

    Such a network decodes by a table, so the table of `quick` replaces contextual latents.
    """
    section = section | dict(family=family, network=options.defaults(family.options))
    if family.model.own_space:
        section = {k: v for k, v in section.items() if k not in ("latents", "flow")}
    elif "latents" in section and kinds.of(Space)[section["latents"]["kind"]].reads_context:
        section |= shared.latent_space("quick")
    if not family.model.has_latents:
        section["sample"].pop("guidance", None)
    return section


def stage(
    preset: str,
    method: Method | str,
    *,
    parent: str = "",
    objective: LossFunction | str = "",
    sampler: Sampler | None = None,
    family: Family | None = None,
    **settings: object,
) -> ConfigDict:
    """Makes the settings of a stage: its method's recipe in a preset, with your changes.

    Whatever you do not give is the recipe's. The keywords of your functions become keys under
    `loss` and `sample`. A keyword that the recipe also has takes the recipe's value.

    Args:
      preset: smoke, quick, gpu or paper.
      method: the kind of a built-in method, or a `Method` of your own.
      parent: the stage that is its teacher. A built-in student has its usual parent by default.
      objective: a loss in place of the method's, `objective(key, student, teacher, batch, ...)`; or
        the name of one of the method's own losses.
      sampler: a sampler in place of the method's. It has no part in training, so the stage reuses
        the run that the method's own sampler would have.
      family: a network in place of the method's or the teacher's.
      **settings: keys of the stage. A section such as `loss` need hold only what changes.

    Returns:
      The stage's section, for `presets.experiment`.
    """
    if isinstance(method, str):
        method = registry.find(method, "a stage's method")
    baseline = registry.find(method.recipe, "a Method's recipe") if method.recipe else None
    section = RECIPES[baseline.kind](preset) if baseline else _plain_recipe(preset, method, parent)
    section |= dict(kind=method.kind, objective=next(iter(method.losses)))
    section["parent"] = parent or section["parent"]
    if method is not baseline:
        section = _for_own_method(section, method, baseline)
        if not (baseline and method.family is baseline.family):
            family = family or method.family
    if family not in (None, ELF):
        section = _for_own_family(section, family)
    return changed(ConfigDict(section), objective=objective, sampler=sampler, **settings)


def changed(
    stage: ConfigDict,
    *,
    objective: LossFunction | str = "",
    sampler: Sampler | None = None,
    **settings: object,
) -> ConfigDict:
    """Copies a stage with some changes, such as one that an experiment file has tuned.

    Args:
      stage: the stage's section, which is left as it is.
      objective: as for `stage`.
      sampler: as for `stage`.
      **settings: keys of the stage. A section such as `loss` need hold only what changes.

    Returns:
      The new section.
    """
    config = configs.copy(stage)
    method = config.get("method") or registry.find(config.kind)
    with config.ignore_type():
        config.objective = objective or config.objective
        if callable(objective):
            own = _loss_section(method, objective, config.loss.to_dict())
            for name in set(config.loss) - set(own):
                del config.loss[name]
            config.loss.update({name: v for name, v in own.items() if name not in config.loss})
        if sampler is not None:
            if not isinstance(sampler, Sampler):
                raise UserError("a stage's sampler must be a Sampler: fpf.Sampler(function)")
            config.sampler, own = sampler, options.defaults(sampler.options)
            config.sample.update({name: v for name, v in own.items() if name not in config.sample})
        if unknown := [name for name in settings if name not in config]:
            raise UserError(f"a stage has no key {unknown[0]}; it has {', '.join(config)}")
        config.update(settings)
    return config


def with_teachers(preset: str, *methods: str) -> list[str]:
    """Lists built-in methods in an order that they can be trained in, with the teachers they need.

    Args:
      preset: smoke, quick, gpu or paper.
      *methods: the kinds of the methods.

    Returns:
      Each kind once, after its teacher.
    """
    order: list[str] = []
    for kind in methods:
        if parent := stage(preset, kind).parent:
            order += with_teachers(preset, parent)
        order.append(kind)
    return list(dict.fromkeys(order))
