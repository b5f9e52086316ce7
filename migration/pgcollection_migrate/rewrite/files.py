"""Apply a plan to one file, in memory: the new parameters and attributes, and the functions."""

import ast
import warnings

from pgcollection_migrate.analysis import autograd
from pgcollection_migrate.analysis.guards import collection_parameter
from pgcollection_migrate.analysis.project import ATTRIBUTE, PARAMETER
from pgcollection_migrate.errors import FileError
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rewrite.functions import write_function
from pgcollection_migrate.rewrite.imports import ImportEditor
from pgcollection_migrate.syntax.nodes import called_name, code_of, dotted
from pgcollection_migrate.syntax.scopes import Module, Scope


def touched(plan: ProjectPlan) -> list[Module]:
    scopes = {item.function for item in plan.functions} | plan.gaining | plan.storing
    return sorted({scope.module for scope in scopes}, key=lambda module: module.path)


def rewrite_file(plan: ProjectPlan, module: Module) -> Module:
    """The file as it will be, compiled to be sure of it."""
    editor = Editor(module)
    imports = ImportEditor(editor, plan.codebase)
    for holder in plan.gaining:
        if holder.module is module:
            _add_parameter(plan, editor, imports, holder)
    for holder in plan.storing:
        if holder.module is module:
            _add_store(plan, editor, imports, holder)
    for item in plan.functions:
        if item.function.module is module:
            write_function(item, editor, imports, stores=item.function in plan.storing)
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


def _add_parameter(
    plan: ProjectPlan, editor: Editor, imports: ImportEditor, function: Scope
) -> None:
    arguments = function.node.args
    texts = [_annotated(PARAMETER, function, imports) or f"{PARAMETER}=None"]
    if function.cls and plan.codebase.hierarchy.is_autograd_method(function):
        # torch ignores a trailing None, so callers that pass no collection are unaffected.
        backward = function.cls.method("backward")
        for statement in backward.returns if backward else ():
            missing = len(function.positional) - autograd.gradient_count(statement.value, function)
            editor.append_results(statement, ["None"] * missing)
    elif not arguments.vararg and not arguments.kwonlyargs:
        texts.insert(0, "*")
    editor.append_parameters(function.node, texts)


def _add_store(plan: ProjectPlan, editor: Editor, imports: ImportEditor, init: Scope) -> None:
    origins = plan.codebase.origins
    assert init.cls
    if any(origins.runs_init(init.cls, other) for other in plan.storing - {init}):
        return  # The collection reaches a base's ``__init__``, which stores it.
    # Subclasses that skip ``__init__``, and objects pickled before the change, find this.
    default = _annotated(ATTRIBUTE, init, imports) or f"{ATTRIBUTE} = None"
    editor.before(code_of(init.cls.node)[0], f"{default}\n")

    store = f"{init.first_parameter}.{ATTRIBUTE} = {collection_parameter(init) or PARAMETER}"
    body = code_of(init.node)
    for statement in body:  # After the base's ``__init__``, unless it may be needed sooner.
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(call, ast.Call) and called_name(call) == "__init__":
            if origins.may_call_back(init, call):
                break
            return editor.after(statement, store)
        inner = list(ast.walk(statement))
        if ast.Return in map(type, inner) or {init.receiver, PARAMETER} & set(map(dotted, inner)):
            break
    if body:
        editor.before(body[0], store, first=True)
    else:
        editor.after(init.node.body[0], store)


def _annotated(name: str, like: Scope, imports: ImportEditor) -> str | None:
    """The declaration with its type, if the function has annotations."""
    if like.node.returns or any(map(like.types, like.parameters)):
        return f"{name}: {imports.annotation()} = None"
    return None
