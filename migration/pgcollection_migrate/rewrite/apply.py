"""Apply a plan in memory: the new parameters and attributes, the helper's calls, and the reads."""

import ast
import json
import re
import warnings
from pathlib import Path

from pgcollection_migrate.analysis.classes import gradient_count
from pgcollection_migrate.analysis.fallbacks import collection_parameter
from pgcollection_migrate.analysis.project import ATTRIBUTE, PARAMETER, RESOLVE
from pgcollection_migrate.edits import IMPORT, AddArgument, InsertBefore, Replace
from pgcollection_migrate.errors import FileError
from pgcollection_migrate.planning.function import FunctionPlan, HelperCall, Rewrite
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.rewrite.imports import ImportEditor
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.scopes import Module, Scope
from pgcollection_migrate.syntax.tree import code_of


def rewrite_files(plan: ProjectPlan) -> dict[Path, Module]:
    """The files that change, as they will be."""
    modules = {scope.module for scope in (*plan.functions, *plan.gaining, *plan.storing)}
    editors = {module: ImportEditor(module, plan.codebase.project) for module in modules}
    for function in plan.gaining:
        _add_parameter(plan, editors[function.module], function)
    for init in plan.storing:
        _add_store(editors[init.module], init)
    for function, own in plan.functions.items():
        _write_function(own, editors[function.module])

    changed = {}
    for module, editor in editors.items():
        changed[module.path] = Module(module.path, editor.result(), module.encoding)
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(changed[module.path].encoded(), module.path.name, "exec", dont_inherit=True)
        except (SyntaxError, UnicodeError) as error:
            message = f"would not compile once rewritten ({error}); exclude it"
            raise FileError(module.path, message) from None
    return changed


def _add_parameter(plan: ProjectPlan, editor: ImportEditor, function: Scope) -> None:
    arguments = function.node.args
    texts = [_annotated(PARAMETER, function, editor) or f"{PARAMETER}=None"]
    if function.cls and plan.codebase.hierarchy.is_autograd_method(function):
        # torch ignores a trailing None, so callers that pass no collection are unaffected.
        backward = function.cls.method("backward")
        for statement in backward.own(ast.Return) if backward else ():
            missing = len(function.positional) - gradient_count(statement.value, function)
            editor.append_results(statement, ["None"] * missing)
    elif not arguments.vararg and not arguments.kwonlyargs:
        texts.insert(0, "*")
    editor.append_parameters(function, texts)


def _add_store(editor: ImportEditor, init: Scope) -> None:
    """It comes first, since a base's ``__init__`` may already run the methods that need it."""
    assert init.cls
    # An object that is given no collection finds this, and has just the attributes that it had.
    default = _annotated(ATTRIBUTE, init, editor) or f"{ATTRIBUTE} = None"
    editor.before(code_of(init.cls.node)[0], f"{default}\n")

    name = collection_parameter(init) or PARAMETER
    store = f"{init.first_parameter}.{ATTRIBUTE} = {name}"
    if name in init.defaults or name not in init.parameters:
        store = f"if {name} is not None:\n{editor.step}{store}"
    if body := code_of(init.node):
        editor.before(body[0], store, first=True)
    else:
        editor.after(init.node.body[0], store)


def _annotated(name: str, like: Scope, editor: ImportEditor) -> str | None:
    """The declaration with its type, if the function has annotations."""
    if like.node.returns or any(map(like.types, like.parameters)):
        return f"{name}: {editor.annotation()} = None"
    return None


def _write_function(plan: FunctionPlan, editor: ImportEditor) -> None:
    variables: dict[Rewrite, str] = {}
    for call in plan.helpers:
        variable = PARAMETER
        if not _may_rebind(plan, call):
            while variable in (call.given, *call.scope.parameters) or call.scope.uses(variable):
                variable = "groups" if variable == PARAMETER else f"resolved_{variable}"
        variables |= dict.fromkeys(call.rewrites, variable)
        helper = editor.name(f"pgcollection.{RESOLVE}", call.statement, call.rewrites[0].site)
        fields = dict.fromkeys(field for rewrite in call.rewrites for field in rewrite.fix.fields)
        arguments = f'{call.given}, owner="{_owner(call)}", required={json.dumps([*fields])}'
        editor.before(call.statement, f"{variable} = {helper}({arguments})")
    for rewrite in plan.rewrites:
        given = rewrite.origin.text
        for edit in rewrite.fix.edits:
            text = edit.text
            if rewrite.keep and "$groups" in text:  # With no collection, it does what it did.
                old = editor.module.text(edit.node) if isinstance(edit, Replace) else "None"
                text += f" if $given is not None else {old}"
            for target in IMPORT.findall(text):
                text = text.replace(f"$<{target}>", editor.name(target, edit.node, rewrite.site))
            text = text.replace("$groups", variables.get(rewrite, given)).replace("$given", given)
            if isinstance(edit, AddArgument):
                editor.arguments[edit.node].append(f"{edit.name}={text}" if edit.name else text)
            elif isinstance(edit, InsertBefore):
                editor.before(edit.node, text)
            else:
                editor.replace(*_fitted(edit.node, text))


def _fitted(node: ast.expr, text: str) -> tuple[ast.expr, str]:
    """What to replace, and the text with the parentheses that it needs in that place."""
    parent, new = tree.parent(node), ast.parse(f"({text}\n)", mode="eval").body
    is_negated = isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not)
    if is_negated and isinstance(parent, ast.expr) and re.fullmatch(r"\S+ == \S+( - 1)?", text):
        return parent, text.replace(" == ", " != ")
    if not isinstance(new, ast.IfExp | ast.BoolOp | ast.Compare):
        return node, text
    stands_alone = isinstance(parent, ast.stmt | ast.Tuple | ast.List) or tree.call_taking(node)
    binds_tighter = isinstance(new, ast.Compare) and isinstance(parent, ast.BoolOp | ast.IfExp)
    return node, text if stands_alone or binds_tighter else f"({text})"


def _may_rebind(plan: FunctionPlan, call: HelperCall) -> bool:
    """A fallback holds only some fields, so no code that wants the argument may run after it."""
    function = plan.function
    if call.given != PARAMETER or call.scope is not function or len(plan.helpers) > 1:
        return False
    wanting: list[ast.expr | ast.stmt] = [*function.loads(PARAMETER)]
    for rewrite in call.rewrites:  # A conditional that an earlier run wrote goes.
        wanting = [node for node in wanting if rewrite.anchor not in tree.parents(node)]
    for rewrite in plan.rewrites:
        if rewrite.keep or rewrite.fix.hands_on:
            wanting += [edit.node for edit in rewrite.fix.edits]
    for node in wanting:
        if flow.is_deferred(node, function.node) or tree.end(node) > tree.start(call.statement):
            return False
    return not flow.loops(call.statement, function.node)


def _owner(call: HelperCall) -> str:
    """What a caller passes the collection to: a function, or a class."""
    function = call.rewrites[0].origin.holder if "." not in call.given else None
    function = function or call.scope.outermost
    if not function.cls:
        return function.name
    if function.name == "__init__" or "." in call.given or function.first_parameter == "ctx":
        return function.cls.name
    return f"{function.cls.name}.{function.name}"
