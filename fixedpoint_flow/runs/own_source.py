"""The copy of a user's Python files that a run of their own method or network keeps."""

import ast
import contextlib
import importlib
import importlib.machinery
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fixedpoint_flow import configs
from fixedpoint_flow.methods import registry, sources
from fixedpoint_flow.methods.base import Method
from fixedpoint_flow.models.base import Family
from fixedpoint_flow.runs import fingerprints
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.support.options import Json

FOLDER, _INDEX = "source", "index.json"
_INSTALLED = (
    Path(configs.__file__).parent,
    *map(Path, (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())),
)


class OwnSource(NamedTuple):
    """A user's files as text, by their paths from the folder that they are imported from.

    Attributes:
      texts: the files that define the user's code, and the files of theirs that those import.
      config: the experiment file among them, as `FILE[:PRESET]`; empty if there was none.
    """

    texts: dict[str, str]
    config: str = ""

    @property
    def fingerprint(self) -> str:
        """A hash of the files that ignores their names, docstrings and comments."""
        return files.fingerprint(sorted(map(fingerprints.of_source, self.texts.values())))


def _modules(name: str) -> Iterator[tuple[str, Path]]:
    """Yields the user's files that importing a dotted name would run, without importing any."""
    parts, folders = name.split("."), None
    for depth in range(1, len(parts) + 1):
        spec = importlib.machinery.PathFinder.find_spec(parts[depth - 1], folders)
        if spec is None:
            return
        if spec.origin:
            file = Path(spec.origin)
            if file.suffix != ".py" or any(map(file.is_relative_to, _INSTALLED)):
                return
            yield (
                "/".join(parts[:depth]) + ("/__init__.py" if file.stem == "__init__" else ".py"),
                file,
            )
        folders = list(spec.submodule_search_locations or ())


def _imported(path: str, tree: ast.AST) -> Iterator[str]:
    """Yields the dotted names that a file, or a part of it, imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.split("/")[: -node.level] if node.level else []
            module = [*package, *filter(None, [node.module])]
            yield from (".".join([*module, alias.name]) for alias in node.names)


def _parts(settings: Json) -> Iterator[object]:
    for _, value in configs.flatten(settings):
        if isinstance(value, Method | Family):
            yield from registry.own_parts(value)
        elif callable(value):
            yield from registry.users([value])


def _with_imports(roots: Iterable[tuple[str, Path]]) -> dict[str, str]:
    texts, waiting = dict[str, str](), list(roots)
    while waiting:
        path, file = waiting.pop()
        if path not in texts:
            texts[path] = file.read_text(encoding="utf-8-sig")
            waiting += [
                found
                for name in _imported(path, ast.parse(texts[path]))
                for found in _modules(name)
            ]
    return texts


def collect(settings: Json, config: str = "") -> OwnSource:
    """Reads the files that define the user's code in some settings.

    Args:
      settings: nested settings, which may hold methods, families and functions.
      config: the experiment file that they came from, as `FILE[:PRESET]`; empty if there is none.

    Returns:
      Those files and the user's files that they import. There are none if all the code is built in.
    """
    roots = []
    for part in _parts(settings):
        file, found = sources.file_of(part), list(_modules(part.__module__))
        roots += found if found and found[-1][1] == file else [(file.name, file)]
    if not (roots and config):
        return OwnSource(_with_imports(roots))
    file, preset = configs.locate(config)
    entry = ":".join(filter(None, [file.name, preset]))
    return OwnSource(_with_imports([*roots, (file.name, file)]), entry)


def read(run: Path) -> OwnSource | None:
    """Reads the copy of the user's files that a run keeps, without running it.

    Args:
      run: the run's folder.

    Returns:
      The files as text, or None if the run has no copy.
    """
    folder = run / FOLDER
    if not (folder / _INDEX).is_file():
        return None
    found = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*.py")}
    texts = {path: file.read_text(encoding="utf-8") for path, file in found.items()}
    return OwnSource(texts, files.read_json(folder / _INDEX).get("config", ""))


def write(run: Path, source: OwnSource) -> None:
    """Stores a copy of the user's files in a run's folder, in place of any earlier copy.

    Args:
      run: the run's folder.
      source: the files.
    """
    if read(run) == source:
        return
    with files.staged(run / FOLDER) as draft:
        for path, text in source.texts.items():
            files.write_text(draft / path, text)
        files.write_json(draft / _INDEX, {"config": source.config})
        shutil.rmtree(run / FOLDER, ignore_errors=True)


@contextlib.contextmanager
def _importing_from(folder: Path, names: set[str]) -> Iterator[None]:
    """Lets the modules `names` be imported from `folder`, and unloads them afterwards.

    Two runs may keep different files of one name, so neither may stay among the loaded modules.
    """

    def unload() -> Json:
        loaded = [name for name in sys.modules if name.partition(".")[0] in names]
        return {name: sys.modules.pop(name) for name in loaded}

    others, search_path, no_bytecode = unload(), list(sys.path), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Bytecode holds the full path of its file.
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        unload()
        sys.modules.update(others)
        sys.path[:], sys.dont_write_bytecode = search_path, no_bytecode


def _imported_on_call(source: OwnSource) -> Iterator[str]:
    for path, text in source.texts.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef) and node.name != "get_config":
                yield from (name.partition(".")[0] for name in _imported(path, node))


def execute(run: Path) -> list[object]:
    """Runs the copy of the user's files that a run keeps.

    Args:
      run: the run's folder.

    Returns:
      The values in its experiment's settings or, if it has no experiment file, the objects that its
      modules define. The list is empty if the run has no copy.

    Raises:
      UserError: if the code fails, or imports one of its own files inside a function.
    """
    if (source := read(run)) is None:
        return []
    folder, entry = (run / FOLDER).absolute(), source.config.partition(":")[0]
    names = [path.removesuffix(".py").replace("/", ".") for path in source.texts if path != entry]
    packages = {name.partition(".")[0] for name in names}
    if packages.intersection(_imported_on_call(source)):
        raise UserError(
            f"the code in {run / FOLDER} imports a file of its own inside a function, so name it "
            f"as --config={run / FOLDER / (source.config or 'FILE')}"
        )
    try:
        with _importing_from(folder, packages):
            if entry:
                settings = configs.read(str(folder / source.config)).to_dict()
                return [value for _, value in configs.flatten(settings)]
            modules = (importlib.import_module(name.removesuffix(".__init__")) for name in names)
            return [value for module in modules for value in vars(module).values()]
    except Exception as error:  # A user's code can raise anything.
        raise UserError(
            f"the code in {run / FOLDER} fails ({type(error).__name__}: {brief(error)}); "
            "give a working copy as --config"
        ) from error
