"""Hashes of code that change with what the code computes, and not with its comments."""

import ast
import enum
import functools
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
from jax.extend import core

from fixedpoint_flow.core import chips
from fixedpoint_flow.support import files

ANY_CHIP = chips.Chip("any")
"""A program that is traced for this chip is the same on every machine."""

_PACKAGE = Path(__file__).parent.parent


def _package_files() -> dict[str, str]:
    found = (file for file in sorted(_PACKAGE.rglob("*.py")) if file.is_file())
    return {f.relative_to(_PACKAGE).as_posix(): f.read_text(encoding="utf-8") for f in found}


_IMPORTED = _package_files()


def _syntax(node: object) -> object:
    if isinstance(node, list):
        return [_syntax(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.AST):
        # Empty fields are left out, since each version of Python adds some.
        fields = {
            name: _syntax(value) for name, value in ast.iter_fields(node) if value is not None
        }
        return [type(node).__name__, {name: value for name, value in fields.items() if value}]
    return repr(node)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@functools.cache
def of_source(text: str) -> str:
    """Hashes Python source, without its docstrings, comments and layout.

    Args:
      text: the source.

    Returns:
      The hash.
    """
    return files.fingerprint(_syntax(ast.parse(text)))


def name_of(file: str) -> str:
    """Names a file of the package.

    Args:
      file: its path.

    Returns:
      Its path from the package's folder, as `of_package` takes it.
    """
    return Path(os.path.relpath(file, _PACKAGE)).as_posix()


def of_package(*, only: tuple[str, ...] = ("",), without: tuple[str, ...] = ()) -> str:
    """Hashes this package's source as it was at import, file by file with `of_source`.

    Args:
      only: the files to include, as prefixes of their paths from the package's folder.
      without: the files to leave out, as such prefixes.

    Returns:
      The hash.
    """
    names = (name for name in _IMPORTED if name.startswith(only) and not name.startswith(without))
    return files.fingerprint([of_source(_IMPORTED[name]) for name in names])


def is_package_edited() -> bool:
    """Tells whether a file of the package has changed since its import, and so may be reloaded."""
    return _package_files() != _IMPORTED


def _array(value: object) -> str:
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        value = jax.random.key_data(value)  # type: ignore[arg-type]
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()


def _parameter(value: object) -> object:
    """Converts a parameter of a jaxpr equation to JSON.

    Functions, meshes and shardings become None, since the jaxprs alone decide the result.
    """
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return files.fingerprint(list(_equations(value)))
    if isinstance(value, tuple | list):
        return [_parameter(item) for item in value]
    if isinstance(value, Mapping):
        return [[k, _parameter(v)] for k, v in sorted(value.items()) if k != "name"]
    is_plain = isinstance(value, int | float | str | np.generic | np.dtype | enum.Enum)
    return str(value) if is_plain else None


def _equations(program: core.ClosedJaxpr | core.Jaxpr) -> Iterator[object]:
    yield [_array(constant) for constant in getattr(program, "consts", ())]
    jaxpr = getattr(program, "jaxpr", program)
    numbers: dict[core.Var, int] = {}

    def named(atom: core.Var | core.Literal) -> object:
        is_literal = isinstance(atom, core.Literal)
        name = _array(atom.val) if is_literal else numbers.setdefault(atom, len(numbers))  # type: ignore[union-attr, arg-type]
        return [name, str(getattr(atom.aval, "dtype", "")), getattr(atom.aval, "shape", ())]

    yield [named(atom) for atom in (*jaxpr.constvars, *jaxpr.invars)]
    for equation in jaxpr.eqns:
        atoms = [named(atom) for atom in (*equation.invars, *equation.outvars)]
        yield [equation.primitive.name, atoms, _parameter(equation.params)]
    yield [named(atom) for atom in jaxpr.outvars]


@functools.lru_cache(maxsize=16)
def _of_jaxpr(jaxpr: core.ClosedJaxpr) -> str:
    return files.fingerprint(list(_equations(jaxpr)))


def of_program(traced: jax.stages.Traced) -> str:
    """Hashes every operation and constant of a traced function, wherever its source lies.

    Two versions of JAX may trace one function differently, so their hashes cannot be compared.

    Args:
      traced: the traced function.

    Returns:
      The hash.
    """
    return _of_jaxpr(traced.jaxpr)


def calls_python(traced: jax.stages.Traced) -> bool:
    """Tells whether a traced function calls back into Python.

    Args:
      traced: the traced function.

    Returns:
      True if it has a callback, whose own code `of_program` cannot see.
    """
    return "_callback[" in str(traced.jaxpr)
