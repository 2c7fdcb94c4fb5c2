"""The package keeps to the design of docs/development.md."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fatso_pm
from fatso_pm.families import Family
from fatso_pm.priors import Prior

ROOT = Path(fatso_pm.__file__).parent
LAYERS = [
    {"geometry", "linalg", "errors", "compiling"},
    {"constraints", "transforms"},
    {"distributions"},
    {"design", "families", "priors", "penalty", "problem", "assembly", "observations"},
    {"solvers", "samplers"},
    {"tuning", "posterior", "results", "storage"},
    {"regression", "optimize", "estimators", "interop", "plots", "__init__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
KNOW_PYMC = {"distributions", "posterior", "optimize", "interop"}


def dotted(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def folder(module):
    return [*module.split("."), "__init__"][1]


SOURCES = {dotted(path): path.read_text("utf8") for path in sorted(ROOT.rglob("*.py"))}
TREES = {module: ast.parse(source) for module, source in SOURCES.items()}


def imported(nodes):
    """Yield the full name of everything imported."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    """Return the modules of this package that one imports, anywhere in its file."""
    names = (name for name in imported(ast.walk(TREES[module])) if name.startswith("fatso_pm."))
    return {name if name in TREES else name.rpartition(".")[0] for name in names}


def modules_where(test):
    return {module for module, tree in TREES.items() if any(map(test, ast.walk(tree)))}


@pytest.mark.parametrize("module", TREES)
def test_imports_point_down(module):
    own = folder(module)
    assert all(LEVEL[folder(name)] <= LEVEL[own] for name in own_imports(module))
    if own in ("solvers", "samplers"):
        others = {"solvers", "samplers", "distributions"} - {own}
        assert not others & set(map(folder, own_imports(module)))
    if own not in KNOW_PYMC:
        assert not {n.split(".")[0] for n in imported(TREES[module].body)} & {"pymc", "pytensor"}


def test_there_is_no_circle_among_modules_or_among_folders():
    modules = {module: own_imports(module) for module in TREES}
    folders = {name: set() for name in LEVEL}
    for module, used in modules.items():
        folders[folder(module)] |= set(map(folder, used)) - {folder(module)}
    for graph in (modules, folders):
        assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_a_mode_imports_none_of_the_slow_libraries():
    code = (
        "import pickle, sys, fatso_pm as fp\n"
        "fit = fp.Regression.from_arrays([[0], [1], [3], [2]], [1, 2, 3, 5]).find_map()\n"
        "repr(pickle.loads(pickle.dumps(fit)))\n"
        "print(*{'pymc', 'pytensor', 'matplotlib', 'formulaic', 'nutpie'} & sys.modules.keys())"
    )
    assert not subprocess.check_output([sys.executable, "-c", code], cwd=ROOT.parent).strip()


def descendants(cls):
    own = [sub for sub in cls.__subclasses__() if sub.__module__.startswith("fatso_pm")]
    return own + [further for sub in own for further in descendants(sub)]


@pytest.mark.parametrize("protocol, home", [(Family, "families"), (Prior, "priors")])
def test_no_code_outside_its_folder_asks_which_family_or_prior_it_has(protocol, home):
    kinds = {f"{cls.__module__}.{cls.__name__}" for cls in descendants(protocol)}
    assert len(kinds) >= 5
    asks_name = re.compile(r"\b(family|prior)\.name\s*(==|!=|in\b)|attr\([\w.]*(family|prior),")
    for module, tree in TREES.items():
        if folder(module) != home:
            names = set(imported(ast.walk(tree)))
            assert not names & kinds, module
            assert not any(name.startswith(f"fatso_pm.{home}._") for name in names), module
            assert not asks_name.search(SOURCES[module]), module


def test_private_names_of_other_libraries_are_in_one_module_each():
    for library, home in [
        ("pymc", "fatso_pm.distributions.pymc_private"),
        ("pytensor", "fatso_pm.distributions.pytensor_private"),
    ]:
        for module, tree in TREES.items():
            names = [name for name in imported(ast.walk(tree)) if name.startswith(library + ".")]
            assert module == home or not any("._" in name for name in names), module
    users = modules_where(lambda node: any(n.startswith("nutpie") for n in imported([node])))
    assert users == {"fatso_pm.samplers.nutpie_private"}
    assert modules_where(lambda node: getattr(node, "attr", "") == "_print_name") == {
        "fatso_pm.distributions.pymc_private"
    }


def test_only_the_design_knows_how_columns_are_scaled():
    users = {
        module
        for module, source in SOURCES.items()
        if re.search(r"matrix\.(spread|shift|centre)\b", source)
    }
    assert users == {"fatso_pm.design.scaling", "fatso_pm.storage.problems"}


@pytest.mark.parametrize("module", TREES)
def test_tolerances_have_names(module):
    functions = (node for node in ast.walk(TREES[module]) if isinstance(node, ast.FunctionDef))
    numbers = (n for f in functions for n in ast.walk(f) if isinstance(n, ast.Constant))
    lines = SOURCES[module].splitlines()
    spelled = (
        lines[n.lineno - 1].encode()[n.col_offset : n.end_col_offset]
        for n in numbers
        if isinstance(n.value, float)
    )
    assert not [text for text in spelled if b"e" in text]


@pytest.mark.slow
def test_a_compiled_posterior_does_not_import_pymc():
    code = (
        "import sys, fatso_pm as fp\n"
        "data = {'x': [0, 1, 3, 2, 4], 'y': [1, 2, 3, 5, 4]}\n"
        "reg = fp.Regression('y ~ x', data, constraints='x >= 0')\n"
        "reg.summary(reg.sample(random_seed=0, target_accept=0.99, progressbar=False))\n"
        "print(*{'pymc', 'pytensor'} & sys.modules.keys())"
    )
    assert not subprocess.check_output([sys.executable, "-c", code], cwd=ROOT.parent).strip()
