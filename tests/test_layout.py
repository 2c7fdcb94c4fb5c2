"""Imports point down the layers, and only some layers know PyMC."""

import ast
from pathlib import Path

import pytest

import fatso_pm

ROOT = Path(fatso_pm.__file__).parent
LAYERS = [
    {"geometry", "errors", "compiling", "linalg"},
    {
        "design",
        "families",
        "priors",
        "constraints",
        "transforms",
        "penalty",
        "problem",
        "hyperpriors",
        "observations",
    },
    {"solvers", "distributions"},
    {"tuning", "posterior", "results", "plots"},
    {"regression", "optimize", "estimators", "interop", "__init__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
KNOW_PYMC = {"distributions", "posterior", "optimize", "interop"}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted(ROOT.rglob("*.py")), ids=lambda path: str(path.relative_to(ROOT))
)
def test_imports(path):
    own, tree = path.relative_to(ROOT).with_suffix("").parts[0], ast.parse(path.read_text("utf8"))
    used = {name[1] for name in imported(ast.walk(tree)) if name[0] == "fatso_pm"}
    assert all(LEVEL[name] <= LEVEL[own] for name in used)
    assert not {"solvers", "distributions"} <= used | {own} or own not in LAYERS[2]
    if own not in KNOW_PYMC:
        assert not {name[0] for name in imported(tree.body)} & {"pymc", "pytensor"}
