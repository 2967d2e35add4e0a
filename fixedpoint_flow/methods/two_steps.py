"""Sampler settings that apply only when `num_steps` is 2, such as `renoise_two_steps`.

In a stage's `sample`, NAME_two_steps is the default of NAME where `num_steps` is 2. It is dropped
as soon as the user chooses NAME itself.
"""

from collections.abc import Collection, Mapping

from fixedpoint_flow.support.options import Json, Option

_SUFFIX = "_two_steps"


def option_of(key: str) -> str:
    """Names the option that a key of `sample` sets.

    Args:
      key: NAME or NAME_two_steps.

    Returns:
      NAME.
    """
    return key.removesuffix(_SUFFIX)


def keys_for(known: Mapping[str, Option]) -> dict[str, Option]:
    """Lists the keys that `sample` may hold.

    Args:
      known: the options of a sampler.

    Returns:
      Those options, and each one's optional key for two steps.
    """
    return {**known, **{name + _SUFFIX: o._replace(default=None) for name, o in known.items()}}


def overlaid(sample: Json, chosen: Json) -> Json:
    """Applies a user's choices, which hold in any number of steps.

    Args:
      sample: a run's settings.
      chosen: the settings that the user has given.

    Returns:
      `sample` with those values, and without the values for two steps that they replace.
    """
    return {key: value for key, value in sample.items() if option_of(key) not in chosen} | chosen


def resolved(sample: Json) -> Json:
    """Puts the values for two steps in force, if they apply.

    Args:
      sample: settings that include `num_steps`.

    Returns:
      The settings, with no key for two steps.
    """
    usual = {key: value for key, value in sample.items() if key == option_of(key)}
    special = {option_of(k): v for k, v in sample.items() if k not in usual and v is not None}
    return usual | special if sample.get("num_steps") == 2 else usual


def after_choices(sample: Json, paper: Json, flagged: Collection[str]) -> Json:
    """Unsets the paper's value for two steps where the user has changed the option itself.

    Args:
      sample: a stage's section `sample`, after any flags.
      paper: the same section in the preset `paper`.
      flagged: the keys of the section that flags have set.

    Returns:
      The section, with None for each such value.
    """

    def gives_way(key: str) -> bool:
        name = option_of(key)
        is_chosen = name in flagged or sample.get(name) != paper.get(name)
        return name != key and is_chosen and key not in flagged and sample[key] == paper.get(key)

    return {key: None if gives_way(key) else value for key, value in sample.items()}
