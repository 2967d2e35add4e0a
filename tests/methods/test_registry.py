"""Only the methods, their models, their presets and their importers know the kinds."""

import ast
from pathlib import Path

import fixedpoint_flow
from fixedpoint_flow.methods.registry import METHODS

PACKAGE = Path(fixedpoint_flow.__file__).parent
MODULES = {method.loss.__module__ for method in METHODS.values()}
# Any stage's parent is called its teacher, so that word is also a key of manifests.
ALLOWED = {"runs/manifest.py": {"teacher"}}


def kinds_named(source):
    """By a string, as an attribute of `presets`, or by importing a method's own file."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and node.value in METHODS:
            yield node.value
        elif isinstance(node, ast.Attribute) and node.attr in METHODS:
            yield from [node.attr] * (ast.unparse(node.value) == "presets")
        elif isinstance(node, ast.ImportFrom):
            yield from MODULES & {node.module, *(f"{node.module}.{a.name}" for a in node.names)}


def test_the_check_sees_each_way_to_name_a_kind():
    source = "from fixedpoint_flow.methods import flow_map\nx = presets.offline, kind == 'online'"
    assert set(kinds_named(source)) == {"fixedpoint_flow.methods.flow_map", "offline", "online"}


def test_no_file_outside_those_folders_names_a_kind():
    found = {}
    for file in PACKAGE.rglob("*.py"):
        name = file.relative_to(PACKAGE).as_posix()
        if not name.startswith(("methods/", "models/", "presets/", "interop/")):
            found[name] = set(kinds_named(file.read_text(encoding="utf-8")))
    assert {name: kinds for name, kinds in found.items() if kinds} == ALLOWED
