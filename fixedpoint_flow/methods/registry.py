"""The built-in methods and families by name. A user's own come with their experiment."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fixedpoint_flow.methods import (
    autoregressive,
    dcd,
    dfm,
    di4c,
    duo,
    elf_star,
    flm,
    flow_map,
    fmlm,
    langflow,
    matching,
    mdlm,
    sdtt,
    search,
    sources,
    teacher,
    token_matching,
)
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.models.base import Family
from fixedpoint_flow.models.masked_lm import MASKED_LM_FLOW, MASKED_LM_TOKENS
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError

Code = Method | Family

METHODS = {
    method.kind: method
    for method in (
        teacher.TEACHER,
        elf_star.ELF_STAR,
        flow_map.OFFLINE,
        flow_map.ONLINE,
        matching.MATCHING,
        token_matching.TOKEN_MATCHING,
        search.SEARCH,
        langflow.LANGFLOW_TEACHER,
        autoregressive.AUTOREGRESSIVE,
        mdlm.MDLM,
        sdtt.SDTT,
        di4c.MDLM_DI4C,
        duo.DUO,
        dcd.DCD,
        di4c.DUO_DI4C,
        flm.FLM,
        fmlm.FMLM,
        dfm.DFM,
        dfm.DFM_PSD,
        dfm.DFM_ESD,
    )
}
FAMILIES = {method.family.name: method.family for method in METHODS.values() if method.family}
FAMILIES |= {family.name: family for family in (MASKED_LM_FLOW, MASKED_LM_TOKENS)}
_PACKAGE = Path(__file__).parent.parent


def find(kind: str, key: str = "kind") -> Method:
    """Looks up a built-in method.

    Args:
      kind: the method's kind.
      key: the setting that named the kind, for the error message.

    Returns:
      The method.

    Raises:
      UserError: if no built-in method has that kind.
    """
    if kind not in METHODS:
        raise UserError(f"{key} must be one of {', '.join(METHODS)}, not {kind!r}")
    return METHODS[kind]


def is_ours(code: Code) -> bool:
    """Tells whether a method or family is built in.

    Args:
      code: a method or a family.

    Returns:
      True if every installation of this package has it.
    """
    return code in (*METHODS.values(), *FAMILIES.values())


def name_of(code: Code) -> str:
    """Names a method or family.

    Args:
      code: a method or a family.

    Returns:
      A method's kind, or a family's name.
    """
    return code.kind if isinstance(code, Method) else code.name


def _parts(code: Code) -> Iterator[object]:
    if isinstance(code, Family):
        yield from (code.network, code.model)
        return
    yield from (*code.losses.values(), code.adapt, code.terms and code.terms.combine)
    yield from (auxiliary.loss for auxiliary in code.auxiliaries)
    for family in filter(None, (code.family, *(a.family for a in code.auxiliaries))):
        yield from _parts(family)


def users(parts: Iterable[object]) -> list[object]:
    """Picks the functions and classes that a user has written.

    Args:
      parts: functions and classes. Entries such as None are skipped.

    Returns:
      The parts that are defined outside this package.
    """
    return [part for part in parts if part and not sources.file_of(part).is_relative_to(_PACKAGE)]


def own_parts(code: Code) -> list[object]:
    """Lists the user's functions and classes in a method or family.

    Args:
      code: a method or a family.

    Returns:
      The parts that are defined outside this package, the sampler's function included.
    """
    return users([*_parts(code), isinstance(code, Method) and code.sampler.sample])


def own_file(code: Code) -> str:
    """Names the user's file that defines a method or family, for messages.

    Args:
      code: a method or a family.

    Returns:
      The name of the first such file, or "its file" if there is none.
    """
    return next((sources.file_of(part).name for part in own_parts(code)), "its file")


def stamp(code: Code) -> str:
    """Identifies a method or family together with the source that shapes its training.

    Args:
      code: a method or a family.

    Returns:
      `NAME@HASH`, where the hash covers the user's source, apart from the sampler.
    """
    return f"{name_of(code)}@{files.fingerprint([*map(sources.source_of, users(_parts(code)))])}"
