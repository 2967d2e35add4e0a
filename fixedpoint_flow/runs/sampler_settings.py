"""The options with which a run can be sampled, and their values.

An option is one of two things. A keyword of the sampler reaches that function as an argument. A
control of the model's head reaches the model in `cond`. `runs/writer.py` hands over both.
"""

import jax
import numpy as np

from fixedpoint_flow.heads.base import PROMPT_GUIDANCE
from fixedpoint_flow.methods import two_steps
from fixedpoint_flow.methods.base import BY_SCORE, SELECTION, Sampler
from fixedpoint_flow.models.absent import needs
from fixedpoint_flow.runs.run import Run
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Count, Json, Option


def sampler_of(run: Run) -> Sampler:
    """Returns the sampler of a run that must have one.

    Args:
      run: the run.

    Returns:
      Its sampler.

    Raises:
      UserError: if sampling needs a user's code that has not been supplied.
    """
    if run.sampler is None:
        file = (run.metadata.code or {})["file"]
        raise UserError(f"{run.metadata.id} needs its author's code to sample: {needs(file)}")
    return run.sampler


def _teacher_controls(run: Run) -> dict[str, Option]:
    known = run.metadata
    if known.teacher:
        return {}
    # A head applies these to its estimate, which a sampler that reads probabilities never asks for.
    is_bypassed = known.code or sampler_of(run).reads_probabilities
    of_head = {} if is_bypassed else run.model.head.teacher_controls
    return {**(PROMPT_GUIDANCE if (known.prompts or {}).get("drop") else {}), **of_head}


def sampler_options(run: Run) -> dict[str, Option]:
    """Lists what `generate` takes for a run, but for `batch_size` and the prompts.

    Args:
      run: the run.

    Returns:
      The `length`, the controls of its head, the keywords of its sampler and `SELECTION`, by name.
    """
    known = {"length": Option(Count), **run.model.head.sampling_controls, **sampler_of(run).options}
    if not run.model.has_random_grid:
        known.pop("random_grid", None)
    return known | _teacher_controls(run) | SELECTION


def as_plain(value: object, option: Option) -> object:
    """Converts a user's value to one that can be checked and hashed.

    Args:
      value: a number, an array of one number, a list, or anything else.
      option: the option that it is given for.

    Returns:
      A Python number, which is a float if the option is one; a tuple for a list; else the value.
    """
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.size == 1:
        value = value.item()
    if option.type is float and isinstance(value, int):
        return float(value)
    return tuple(value) if isinstance(value, list) else value


def _check_selection(run: Run, settings: Json) -> None:
    if settings["choose_by"] and not settings["best_of"]:
        raise UserError("choose_by would have no effect without best_of; give that too")
    if settings["choose_by"] == BY_SCORE:
        if run.scores is None and settings["best_of"] > 1:
            raise UserError(
                "choose_by=score needs your score function; name its experiment file as --config, "
                "or give --trust_code"
            )
    elif settings["best_of"] and not (sampler_of(run).confidence or run.model.has_latents):
        raise UserError("this run's Sampler has no confidence, so best_of needs choose_by=score")


def sampler_settings(run: Run, **given: object) -> Json:
    """Resolves the value of every sampling option.

    Args:
      run: the run.
      **given: the user's choices. A value of None is no choice.

    Returns:
      Each option's given value; or else the run's stored value; or else its declared default.

    Raises:
      UserError: for an option that the run does not take, or a value outside its range.
    """
    given = {name: value for name, value in given.items() if value is not None}
    known, stored = sampler_options(run), {**run.metadata.sample, "length": run.metadata.length}
    if unknown := sorted(set(given) - set(known)):
        raise UserError(f"{unknown[0]} does not apply to this run, which takes {', '.join(known)}")
    settings = two_steps.resolved(options.defaults(known) | two_steps.overlaid(stored, given))
    settings = {name: as_plain(settings[name], known[name]) for name in known if name in settings}
    options.check_all("", settings, known)
    _check_selection(run, settings)
    if sampler_of(run).by_token:
        if settings["num_steps"] not in (settings["length"], run.metadata.length):
            raise UserError("this run writes a token a step, so give length and not num_steps")
        settings["num_steps"] = settings["length"]
    return settings


def controls_in(run: Run, settings: Json) -> tuple[str, ...]:
    """Picks the settings that go into `cond`.

    Args:
      run: the run.
      settings: the result of `sampler_settings`.

    Returns:
      The names of the head's controls, and of any teacher controls not at their defaults.
    """
    costly = (name for name, c in _teacher_controls(run).items() if settings[name] != c.default)
    return (*run.model.head.sampling_controls, *costly)


def as_recorded(settings: Json) -> Json:
    """Picks the settings that a row of results records.

    Args:
      settings: the result of `sampler_settings`.

    Returns:
      Those that are numbers or text.
    """
    return {name: v for name, v in settings.items() if isinstance(v, int | float | str)}


def diversities_of(run: Run) -> tuple[str, ...]:
    """Finds the options that raise the entropy of a run's text.

    For a flow, the sampler's noise comes before the decoder's rarity: more noise gives other words
    that fit their context, and a higher rarity gives words that do not.

    Args:
      run: the run.

    Returns:
      Their names, the cheapest in gPPL first. The one name is empty if there is no such option.
    """
    sampler, of_head = sampler_of(run), run.model.head.diversity
    if sampler.one_time and sampler.diversity and of_head == "rarity":
        return sampler.diversity, of_head
    return (of_head or sampler.diversity,)
