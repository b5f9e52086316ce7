"""Public names that load on first use, so that importing a package imports no torch."""

import ast
import importlib
import inspect
import sys
from collections.abc import Callable


def on_first_use(
    package: str,
) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """A package's ``__getattr__``, ``__dir__`` and ``__all__``.

    The one list of its names is the one that type checkers read: ``from module import a as a``.
    """
    modules: dict[str, str] = {}
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[package]))):
        if isinstance(node, ast.ImportFrom):
            modules |= {name.name: node.module or "" for name in node.names if name.asname}

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(modules[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return load, lambda: sorted({*vars(sys.modules[package]), *modules}), sorted(modules)
