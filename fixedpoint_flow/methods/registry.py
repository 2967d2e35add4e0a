"""Our methods and families by name. A user's own come with their experiment."""

import inspect
from collections.abc import Iterator
from pathlib import Path

from fixedpoint_flow import files
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.methods import elf_star, flow_map, langflow, teacher
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.models.base import Family

Code = Method | Family

METHODS = {
    method.kind: method
    for method in (
        teacher.TEACHER,
        elf_star.ELF_STAR,
        flow_map.OFFLINE,
        flow_map.ONLINE,
        langflow.LANGFLOW_TEACHER,
    )
}
FAMILIES = {method.family.name: method.family for method in METHODS.values() if method.family}
_PACKAGE = Path(__file__).parent.parent


def find(kind: str, key: str = "kind") -> Method:
    """One of our methods. `key` is the setting that named it."""
    if kind not in METHODS:
        raise UserError(f"{key} must be one of {', '.join(METHODS)}, not {kind!r}")
    return METHODS[kind]


def is_ours(code: Code) -> bool:
    """Whether every installation has it."""
    return code in (*METHODS.values(), *FAMILIES.values())


def name_of(code: Code) -> str:
    """A method's kind, or a family's name."""
    return code.kind if isinstance(code, Method) else code.name


def _parts(code: Code) -> Iterator[object]:
    if isinstance(code, Family):
        yield from (code.network, code.model)
        return
    yield from (*code.losses.values(), code.sampler.sample, code.adapt)
    yield from (auxiliary.loss for auxiliary in code.auxiliaries)
    for family in filter(None, (code.family, *(a.family for a in code.auxiliaries))):
        yield from _parts(family)


def source_file(part: object) -> Path:
    """Where a function or class is defined."""
    try:
        return Path(inspect.getfile(part))  # type: ignore[arg-type]
    except TypeError as error:
        raise UserError(f"{part!r:.60} is not a function or class defined in a file") from error


def own_files(code: Code) -> list[Path]:
    """The user's files that define it."""
    found = dict.fromkeys(source_file(part) for part in _parts(code) if part)
    return [file for file in found if not file.is_relative_to(_PACKAGE)]


def stamp(code: Code) -> str:
    """Its name, and a hash of the user's files that define it."""
    sources = [file.read_text(encoding="utf-8") for file in own_files(code)]
    return f"{name_of(code)}@{files.fingerprint(sources)}"
