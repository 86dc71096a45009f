"""Finding what a checkpoint names, without running it. Only definitions and imports count, and no comment or text."""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path


def find_module(name: str) -> ModuleSpec | None:
    """What importing `name` would find, without running the packages above it."""
    package, _, tail = name.rpartition(".")
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not tail.isidentifier():
        return None
    if not package:
        return find_spec(name)
    above = find_module(package)
    folders = list(above.submodule_search_locations or ()) if above else []
    return PathFinder.find_spec(tail, folders) if folders else None


def is_subclass(dotted: str, kinds: tuple[type, ...]) -> bool:
    """Whether `dotted` is declared as a class that derives from one of `kinds`."""
    waiting, seen = [dotted], set()
    while waiting:
        module, _, name = waiting.pop().rpartition(".")
        if (module, name) in seen:
            continue
        seen.add((module, name))
        loaded = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if loaded is None:
            waiting += _leads(module, name)
        elif isinstance(loaded, type) and issubclass(loaded, kinds):
            return True
    return False


def definition(dotted: str) -> ast.ClassDef | ast.FunctionDef | None:
    """The class or function of that name, if it is written in the package that the name begins with."""
    seen = set()
    while dotted not in seen:
        seen.add(dotted)
        module, _, name = dotted.rpartition(".")
        nodes, imports = _read(module)
        for node in getattr(nodes[0], "body", ()) if nodes else ():
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                return node
        source = dict(imports).get(name, "")
        if source.partition(".")[0] == module.partition(".")[0]:
            dotted = source
    return None


def imported_names(module: str) -> list[str]:
    """The full name of each thing that the module imports."""
    return [full for _, full in _read(module)[1]]


def _leads(module: str, name: str) -> Iterator[str]:
    """The full names of the bases of the module's class `name`, or of what the module imports as `name`."""
    nodes, imports = _read(module)
    yield from (full.replace("*", name) for alias, full in imports if alias in (name, "*"))
    for node in nodes:
        if isinstance(node, ast.ClassDef) and node.name == name:
            for base in node.bases:
                first, dot, rest = ast.unparse(base).partition("[")[0].partition(".")
                yield dict(imports).get(first, f"{module}.{first}") + dot + rest


def _read(module: str) -> tuple[list[ast.AST], list[tuple[str, str]]]:
    """A module's syntax nodes, and for each import the name that it binds and its full name."""
    spec = find_module(module)
    if spec is None or not (spec.origin or "").endswith(".py"):
        return [], []
    package = module if spec.submodule_search_locations else module.rpartition(".")[0]
    nodes = list(ast.walk(ast.parse(Path(str(spec.origin)).read_bytes(), str(spec.origin))))
    imports = []
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                imports += [(alias.asname, alias.name)] if alias.asname else [(top, top), (alias.name, alias.name)]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            source = resolve_name("." * node.level + (node.module or ""), package)
            imports += [(alias.asname or alias.name, f"{source}.{alias.name}") for alias in node.names]
    return nodes, imports
