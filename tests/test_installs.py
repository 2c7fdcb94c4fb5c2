"""Upgrades, read-only installs and declared dependencies."""

import ast
import importlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from numba.core.dispatcher import Dispatcher

import fatso_pm

PACKAGE = Path(fatso_pm.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
# `restrict` calls `add_multiple`, which lies in another file.
CALL = """
import numpy as np
from fatso_pm.solvers.faces import Face, restrict
one, none = np.zeros(1, np.int64), np.zeros(0, np.int64)
face = Face(np.arange(2), np.ones(2), *[none] * 4, one, one + 1, np.ones((1, 1)), np.ones((1, 1)))
print(restrict(face, np.array([1.0, 5.0]))[0])
"""


@pytest.fixture
def installed(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "fatso_pm", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def run(folder, code, **variables):
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=folder, env=env | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.slow
def test_an_upgrade_of_a_callee_reaches_its_cached_caller(installed):
    assert run(installed, CALL) == "4.0"
    old = set(installed.rglob("*.nb[ic]"))
    callee = installed / "fatso_pm/linalg.py"
    callee.write_text(callee.read_text().replace("+= factor * source", "+= 2 * factor * source"))
    assert run(installed, CALL) == "3.0"
    assert old and not old & set(installed.rglob("*.nb[ic]"))


def test_the_package_works_where_no_cache_folder_is_writable(installed):
    # Permissions do not stop root, but nobody can make a folder where a file stands.
    for folder in {path.parent for path in installed.rglob("*.py")}:
        (folder / "__pycache__").touch()
    (installed / "home").touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(installed / "home"))
    assert run(installed, CALL, **homes) == "4.0"
    assert not list(installed.rglob("*.nb[ic]"))


def test_the_fingerprint_covers_all_compiled_code_and_its_constants():
    marked = {path for path in SOURCES if "fatso_pm.compiling" in path.read_text("utf8")}
    for path in set(SOURCES) - {PACKAGE / "compiling.py"}:
        assert not re.search(r"cache=True|\bnjit\b|\bcfunc\b", path.read_text("utf8")), path
    for path in marked - {PACKAGE / "compiling.py"}:
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        values = vars(importlib.import_module(name)).values()
        used = {n for v in values if isinstance(v, Dispatcher) for n in v.py_func.__code__.co_names}
        for node in ast.parse(path.read_text("utf8")).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fatso_pm"):
                if used & {alias.name for alias in node.names}:
                    assert Path(importlib.import_module(node.module).__file__) in marked


def test_every_import_is_declared():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text("utf8"))["project"]
    optional = [line for lines in project["optional-dependencies"].values() for line in lines]
    declared = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"] + optional}
    imported = set()
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text("utf8")))):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.split(".")[0])
    providers = packages_distributions()
    for name in imported - sys.stdlib_module_names - {"fatso_pm"}:
        assert declared & {dist.lower().replace("_", "-") for dist in providers[name]}, name
