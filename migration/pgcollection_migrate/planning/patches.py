"""What ``setattr`` and ``mock.patch`` replace."""

from __future__ import annotations

import ast

from pgcollection_migrate.analysis.project import External, Project, Value
from pgcollection_migrate.syntax.nodes import called_name, string
from pgcollection_migrate.syntax.scopes import Module

PATCHERS = ("setattr", "patch", "object", "register_patch")


def patched(project: Project, module: Module, call: ast.Call) -> tuple[Value, Value]:
    """The owner and the target of ``setattr(owner, "name", ...)`` or ``patch("owner.name")``."""
    if called_name(call) not in PATCHERS or not call.args:
        return None, None
    if path := string(call.args[0]):
        path, _, name = path.rpartition(".")
        owner = _at(project, module, path)
    else:
        name = (len(call.args) > 1 and string(call.args[1])) or "?"
        owner = project.resolve(module, call.args[0])
    return owner, project.member(owner, name)


def _at(project: Project, module: Module, path: str) -> Value:
    """A dotted path may go on past its module, as ``package.module.Class`` does."""
    found = project.imported(module, path)
    above, _, name = path.rpartition(".")
    if above and isinstance(found, External):
        return project.member(_at(project, module, above), name)
    return found
