"""How a class changes its attributes, read from its source. Values alone cannot tell a sum from a latest value."""

import ast
import contextlib
import inspect
import textwrap
from typing import NamedTuple

from samestep.adapter.refusals import LIGHTNING


class Habits(NamedTuple):
    sums: set[str]  # self.a += ..., self.a[key] += ... or self.a = self.a + ...
    recursive: set[str]  # read and written by one method that a step may call, so perhaps made from the earlier value


def habits_of(kind: type) -> Habits:
    found = Habits(set(), set())
    for base in kind.__mro__:
        if not base.__module__.startswith((*LIGHTNING, "torch.", "builtins")):
            with contextlib.suppress(OSError, TypeError, SyntaxError):  # It has no source file of its own.
                for method in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
                    if isinstance(method, ast.FunctionDef) and _may_run_in_a_step(method.name):
                        _read(method, found)
    return found


def _may_run_in_a_step(name: str) -> bool:
    return "_batch_" in name or not name.startswith(("on_", "__init__", "setup"))


def _read(method: ast.FunctionDef, found: Habits) -> None:
    nodes = list(ast.walk(method))
    # `if self.example is None` asks only whether there is a value.
    asked = {id(node.left) for node in nodes if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and id(node) not in asked]
    read, written = ({node.attr for node in attributes if isinstance(node.ctx, use)} for use in (ast.Load, ast.Store))
    found.recursive.update(read & written)
    for node in nodes:
        if isinstance(node, ast.AugAssign):
            (found.sums if isinstance(node.op, ast.Add) else found.recursive).add(_attribute(node.target))
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp) and isinstance(node.value.op, ast.Add):
            found.sums.update(_attribute(each) for each in node.targets if _alike(each, node.value.left))


def _attribute(target: ast.expr) -> str:
    return _attribute(target.value) if isinstance(target, ast.Subscript) else getattr(target, "attr", "")


def _alike(first: ast.expr, second: ast.expr) -> bool:
    return ast.unparse(first) == ast.unparse(second)
