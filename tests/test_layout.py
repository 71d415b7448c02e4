"""The package's plan: imports run downward, and no part reaches into another."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import torchortho

ROOT = Path(torchortho.__file__).parent
#: From the bottom up. A part may import its own modules, and those of a lower layer.
LAYERS = [
    ["_core"],
    ["_coupling", "_kernels", "_linalg"],
    ["penalties"],
    ["constraints", "couplings", "functional"],
    ["_model", "_prox_step"],
    ["losses", "optim"],
    ["solvers"],
    ["training"],
    ["compression", "estimators", "plot"],
    ["__init__"],
    ["__main__"],
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for path in ROOT.rglob("*.py")
}


def part(module):
    return module.partition(".")[0]


def nodes(*kinds):
    """Yield every syntax node of these kinds, after the name of its module."""
    for module, tree in TREES.items():
        yield from ((module, node) for node in ast.walk(tree) if isinstance(node, kinds))


def imports():
    """Map each module to those that it imports anywhere, in functions and for typing too."""
    found = {module: set() for module in TREES}
    for module, node in nodes(ast.Import, ast.ImportFrom):
        for alias in node.names:
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if part(name) == "torchortho":
                name = name.partition(".")[2]
                found[module].add(name if name in TREES else name.rpartition(".")[0] or "__init__")
    return found


def test_imports_run_downward():
    upward = [
        (module, target)
        for module, targets in imports().items()
        for target in targets
        if part(target) != part(module) and LEVEL[part(target)] >= LEVEL[part(module)]
    ]
    assert upward == []


def test_imports_have_no_cycle():
    try:
        graphlib.TopologicalSorter(imports()).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def private_members():
    """Map each private member of our classes to the modules that define it."""
    owners = {}
    for module, node in nodes(ast.ClassDef):
        for inner in ast.walk(node):
            stored = isinstance(getattr(inner, "ctx", None), ast.Store)
            if stored or isinstance(inner, ast.FunctionDef):
                name = getattr(inner, "attr", None) or getattr(inner, "id", None) or ""
                owners.setdefault(name or getattr(inner, "name", ""), set()).add(module)
    return {name: found for name, found in owners.items() if re.fullmatch("_[^_].*", name)}


def members_used():
    """Yield a module, an object and its member for each attribute, by getattr and its kin too."""
    for module, node in nodes(ast.Attribute):
        yield module, node.value, node.attr
    for module, node in nodes(ast.Call):
        if ast.unparse(node.func).strip("_").endswith("attr") and len(node.args) > 1:
            yield module, node.args[0], getattr(node.args[1], "value", None)


def test_no_file_reads_the_private_members_of_another_files_objects():
    owners = private_members()
    foreign = {
        (module, name)
        for module, holder, name in members_used()
        if ast.unparse(holder) not in ("self", "cls", "super()")
        and module not in owners.get(name, {module})
    }
    assert foreign <= {
        # torch's readers of an uncoalesced tensor, whose names our classes share.
        ("_core.arrays", "_indices"),
        ("_core.arrays", "_values"),
        # `traits_of` is the one reader of what a penalty declares.
        ("penalties._traits", "_traits"),
    }


def test_nothing_above_the_penalties_tests_a_penaltys_class():
    classes = {
        node.name
        for module, node in nodes(ast.ClassDef)
        if part(module) in ("penalties", "constraints") and node.name != "Penalty"
    }
    tests = [
        (module, node.lineno)
        for module, node in nodes(ast.Call)
        if LEVEL[part(module)] > LEVEL["constraints"]
        and getattr(node.func, "id", "") in ("isinstance", "issubclass")
        and classes & {getattr(name, "id", "") for name in ast.walk(node.args[1])}
    ]
    assert tests == []
