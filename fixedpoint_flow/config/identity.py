"""Settings as JSON, and the hashes that name runs and seed them."""

import re
from collections.abc import Mapping

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.methods import registry, sources
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.models.family import Family
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json

_NOT_HASHED = ("sample", "eval_steps", "run", "init", "parent", "epochs", "epoch_limit")
# A setting that is added later goes here with the value that changes nothing. It is then left out
# of the hash, and stored runs keep their names.
_NEUTRAL = {"reuse": 1, "student_start": False, "window": 0, "shortlist": 0, "rarity": 1.0}
_NEUTRAL |= {"frequency_penalty": 0.0}


def _without_unset_sizes(section: Mapping[str, Tree]) -> Json:
    """A student's `network` holds only what differs from its teacher's."""
    if not (section.get("parent") and "network" in section):
        return dict(section)
    network = {name: value for name, value in section["network"].items() if value is not None}
    others = {name: value for name, value in section.items() if name != "network"}
    return others | ({"network": network} if network else {})


def as_json(value: Tree, key: str = "") -> Tree:
    """Settings as JSON. Code stands for its name and the source of its file."""
    if isinstance(value, Mapping):
        items = _without_unset_sizes(value).items()
        return {name: as_json(item, f"{key}.{name}".lstrip(".")) for name, item in items}
    if isinstance(value, tuple | list):
        return [as_json(item, key) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    try:
        if isinstance(value, Method | Family):
            return registry.stamp(value)
        source = sources.file_of(value).read_text(encoding="utf-8")
    except (UserError, OSError) as error:
        raise UserError(
            f"{key} must hold numbers, text, or functions defined in a file: {error}"
        ) from error
    return f"{value.__qualname__}@{files.fingerprint(source)}"


def without_neutral(settings: Json) -> Json:
    """Without the settings whose values change nothing."""
    return {
        name: without_neutral(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if (name, value) not in _NEUTRAL.items()
    }


def without_stamps(value: Tree) -> Tree:
    """JSON settings in which a user's code stands by its name alone."""
    if isinstance(value, dict):
        return {name: without_stamps(item) for name, item in value.items()}
    return re.sub(r"@[0-9a-f]{10}$", "", value) if isinstance(value, str) else value


def run_id(name: str, stage: Json, seed: int, precision: str, text: Json, parents: Tree) -> str:
    """A run's folder. `parents` are the identities of its teacher and of its `init`, or None."""
    hashed = {key: value for key, value in as_json(stage).items() if key not in _NOT_HASHED}
    settings = without_neutral(hashed) | {"seed": seed}
    identity = {"stage": settings, "precision": precision, "data": text, "from": parents}
    return f"{name}-{files.fingerprint(identity)}"


def stream_seed(seed: int, kind: str, init_digest: str | None) -> int:
    """Stages, and a run and its continuation, must not replay each other's rows and noise."""
    return int(files.fingerprint([seed, kind, init_digest]), 16) % 2**31
