"""Apply a plan to one file, in memory."""

from __future__ import annotations

import warnings

from pgcollection_migrate.errors import FileError
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.rewrite.declarations import Declarations
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rewrite.functions import FunctionWriter
from pgcollection_migrate.rewrite.imports import ImportEditor
from pgcollection_migrate.syntax.scopes import Module


def touched(plan: ProjectPlan) -> list[Module]:
    modules = {scope.module for scope in [*plan.functions, *plan.gaining, *plan.storing]}
    return sorted(modules, key=lambda module: module.path)


def rewrite_file(plan: ProjectPlan, module: Module) -> Module:
    """The file as it will be, compiled to be sure of it."""
    editor = Editor(module)
    imports = ImportEditor(editor, plan.codebase)
    declarations = Declarations(editor, imports, plan)
    for holder in plan.gaining:
        if holder.module is module:
            declarations.add_parameter(holder)
    for holder in plan.storing:
        if holder.module is module:
            declarations.add_store(holder)
    functions = [item for item in plan.functions if item.module is module]
    for function in functions:
        FunctionWriter(editor, imports, plan, function).write()
    imports.finish()
    result = Module(module.path, editor.result(), module.encoding)
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(result.tree, module.path, "exec", dont_inherit=True)
        result.encoded()
    except (FileError, SyntaxError, UnicodeError) as error:
        message = f"is left unchanged: the rewritten file would not compile ({error})"
        raise FileError(module.path, message) from None
    return result
