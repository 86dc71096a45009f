"""The generated reference pages are complete and up to date."""

import inspect
import pkgutil
import re
import runpy
import shutil

import pytest
from launching import ROOT
from lightning import LightningModule

import samestep
import samestep.testing
from samestep.config import compose, project
from samestep.config.schema import KEYS
from samestep.engine import protocols

TEMPLATE = ROOT / "{{cookiecutter.__folder}}"
ENTRY = r"(?m)^\.\. auto(\w+):: ([\w.]+).*(?:\n   :members: (.*(?:\n      .*)*))?"
ENTRIES = {  # each documented name, with its kind and the members that are shown
    name: (kind, re.findall(r"\w+", members))
    for kind, name, members in re.findall(ENTRY, (ROOT / "docs/reference/api.md").read_text())
}


def imported_names(code):
    """The full names that `code` takes from samestep. It is searched as text, because some of it is a template."""
    modules = {}
    if re.search(r"\bimport samestep\b", code):
        modules["samestep"] = "samestep"
    for module, names in re.findall(r"\bfrom (samestep[\w.]*) import (\([^)]*\)|[\w, ]+)", code):
        for name in re.findall(r"\w+", names):
            if inspect.ismodule(pkgutil.resolve_name(f"{module}.{name}")):
                modules[name] = f"{module}.{name}"
            else:
                yield f"{module}.{name}"
    without_imports = re.sub(r"\bfrom samestep[\w.]* import", "", code)
    for name, module in modules.items():
        yield from (f"{module}.{used}" for used in re.findall(rf"(?<![\w.]){name}\.(\w+)", without_imports))


def documented_members(task):
    """Those that the page shows for this class and its bases, and the attributes that their docstrings describe."""
    found = set()
    for name, (_, members) in ENTRIES.items():
        documented = pkgutil.resolve_name(name)
        if documented in task.__mro__:
            found |= {*members, *re.findall(r"(?m)^    (\w+): ", inspect.cleandoc(documented.__doc__))}
    return found


def test_the_api_page_has_all_that_projects_and_examples_import():
    files = [*TEMPLATE.rglob("*"), *(ROOT / "docs/example").rglob("*")]
    codes = [path.read_text() for path in files if path.suffix in (".py", ".ipynb", ".md")]
    imported = {name for code in codes for name in imported_names(code)}
    assert {"samestep.Task", "samestep.load", "samestep.models.images.build"} <= imported
    assert not imported - ENTRIES.keys()


def test_the_api_page_has_the_public_names():
    names = {f"{module.__name__}.{name}" for module in (samestep, samestep.testing) for name in module.__all__}
    for name, value in vars(protocols).items():
        if getattr(value, "_is_runtime_protocol", False) and value.__module__ == protocols.__name__:
            names.add(f"{protocols.__name__}.{name}")
    assert not names - ENTRIES.keys()


@pytest.mark.parametrize("path", sorted(TEMPLATE.glob("src/*/*/task.py")), ids=lambda path: path.parent.name)
def test_the_api_page_has_the_members_that_a_generated_task_uses(path):
    code = path.read_text()
    base = pkgutil.resolve_name(next(name for name in imported_names(code) if name.startswith("samestep.tasks.")))
    used = set(re.findall(r"(?:self\.|def )(\w+)", code))
    assert not used - documented_members(base) - set(dir(LightningModule())), "add them to docs/reference/api.md"


def test_all_on_the_api_page_has_a_docstring():
    for name, (kind, members) in ENTRIES.items():
        documented = pkgutil.resolve_name(name)
        if kind == "data":  # Its description is a comment.
            continue
        assert (documented.__doc__ or "").strip().endswith("."), name  # A NamedTuple makes up one that does not.
        for member in members:
            found = getattr(documented, member)
            assert member in vars(documented) and found.__doc__, f"{name}.{member}"


def keys_page():
    return runpy.run_path(ROOT / "scripts/list_keys.py")["page"]()


def test_the_manual_lists_the_keys_as_they_are_declared(tmp_path, monkeypatch):
    """On a copy of conf/ with files such as a user adds, which must not show on the page."""
    conf = shutil.copytree(project.CONF, tmp_path / "conf")
    (conf / "local").mkdir(exist_ok=True)
    (conf / "local/default.yaml").write_text("# @package _global_\ndata: {global_batch_size: 7}")
    shutil.copy(ROOT / "docs/example/regression.yaml", conf / "task")
    monkeypatch.setattr(project, "CONF", conf)
    monkeypatch.setattr(project, "folders", [])
    monkeypatch.setattr(compose.run_hydra, "__defaults__", (conf / "config.yaml",))
    assert keys_page() == (ROOT / "docs/reference/keys.md").read_text(), "make format"
    assert all(key.accepts(key.default) or key.default is None for key in KEYS.values())
