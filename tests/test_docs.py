"""Run every example: docstrings, the README, the manual and the notebooks.

The README's shell commands run in .ci/run, since one of them starts these tests.
"""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from fatso_pm.families import Family
from fatso_pm.priors import Prior

ROOT = Path(__file__).parents[1]
SOURCES = [path for path in ROOT.glob("fatso_pm/**/*.py") if ">>>" in path.read_text("utf8")]
# tests/marketing runs the page on pymc-marketing, in that package's own environment.
PAGES = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.stem != "marketing")]
plt.switch_backend("agg")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("path", sorted(SOURCES), ids=lambda path: path.stem)
def test_docstrings(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    failed, tried = doctest.testmod(importlib.import_module(name))
    assert tried and not failed


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(filter(blocks, PAGES)), ids=lambda page: page.stem)
def test_pages(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    namespace = {}
    for language, code in blocks(page):
        if (page.stem, language) != ("README", "sh"):
            assert language == "python"
            exec(compile(code, page.name, "exec"), namespace)
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks(path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    nbclient.execute(notebook, cwd=path.parent, timeout=900)


def test_every_section_that_the_code_cites_exists():
    source = "".join(path.read_text("utf8") for path in ROOT.glob("fatso_pm/**/*.py"))
    source = re.sub(r"\s+", " ", source)
    cited = re.findall(r'docs/([\w-]+\.md), "([^"]+)"', source)
    cited += [pair[::-1] for pair in re.findall(r'"([^"]+)" in docs/([\w-]+\.md)', source)]
    assert len(cited) > 50
    for page, title in set(cited):
        assert f"# {title}\n" in (ROOT / "docs" / page).read_text("utf8"), (page, title)


def public_callables():
    """Yield all that the API reference shows, with the methods of its classes."""
    for name in re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf8"), re.MULTILINE):
        found = pkgutil.resolve_name(name)
        members = [getattr(found, n) for n in found.__all__] if inspect.ismodule(found) else [found]
        for member in filter(callable, members):
            yield member
            if inspect.isclass(member) and member not in (Family, Prior):
                names = [n for n in vars(member) if not n.startswith("_")]
                yield from (m for n in names if callable(m := getattr(member, n)))


@pytest.mark.parametrize("function", list(public_callables()), ids=lambda f: f.__qualname__)
def test_public_docstrings_give_every_parameter_and_the_result(function):
    """ruff cannot tell that a function in a private module is exported."""
    text = inspect.getdoc(function)
    assert text
    if inspect.isclass(function):
        return
    listed = text.partition("Parameters\n---")[2].partition("Returns\n---")[0]
    names = re.findall(r"\w+", " ".join(re.findall(r"^\S[^:\n]*", listed, re.MULTILINE)))
    assert set(inspect.signature(function).parameters) - {"self"} <= set(names)
    assert "Returns\n---" in text
