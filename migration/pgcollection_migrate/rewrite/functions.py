"""Write out the rewrites of one function: the helper's call, and the reads."""

import ast
import itertools
import json
import re

from pgcollection_migrate.analysis.project import PARAMETER, RESOLVE
from pgcollection_migrate.edits import IMPORT, AddArgument, Edit, InsertBefore, Replace
from pgcollection_migrate.planning.function import FunctionPlan, HelperCall, Rewrite
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rewrite.imports import ImportEditor
from pgcollection_migrate.syntax import flow, tree


def write_function(plan: FunctionPlan, editor: Editor, imports: ImportEditor, stores: bool) -> None:
    """``stores`` tells whether it is an ``__init__`` that comes to keep the collection."""
    variables: dict[Rewrite, str] = {}
    for call in plan.helpers:
        variable = PARAMETER if _may_rebind(plan, call, stores) else _free_name(call)
        variables |= dict.fromkeys(call.rewrites, variable)
        helper = imports.name(f"pgcollection.{RESOLVE}", call.statement, call.rewrites[0].site)
        fields = dict.fromkeys(field for rewrite in call.rewrites for field in rewrite.fix.fields)
        arguments = f'{call.given}, owner="{_owner(call)}", required={json.dumps([*fields])}'
        editor.before(call.statement, f"{variable} = {helper}({arguments})")
    for rewrite in plan.rewrites:
        given = rewrite.origin.text
        for edit in rewrite.fix.edits:
            text = _template(rewrite, edit)
            for target in IMPORT.findall(text):
                text = text.replace(f"$<{target}>", imports.name(target, edit.node, rewrite.site))
            text = text.replace("$groups", variables.get(rewrite, given)).replace("$given", given)
            if isinstance(edit, AddArgument):
                editor.append_argument(edit.node, f"{edit.name}={text}" if edit.name else text)
            elif isinstance(edit, InsertBefore):
                editor.before(edit.node, text)
            else:
                editor.replace(*_fitted(edit.node, text))


def _template(rewrite: Rewrite, edit: Edit) -> str:
    """A kept read asks the collection if there is one, and otherwise does what it did before."""
    if not rewrite.keep or "$groups" not in edit.text:
        return edit.text
    old = rewrite.site.module.text(edit.node) if isinstance(edit, Replace) else "None"
    return f"{edit.text} if $given is not None else {old}"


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


def _may_rebind(plan: FunctionPlan, call: HelperCall, stores: bool) -> bool:
    """A fallback holds only some fields, so no code that wants the argument may run after it."""
    function = plan.function
    if call.given != PARAMETER or call.scope is not function or len(plan.helpers) > 1:
        return False
    wanting: list[ast.expr | ast.stmt] = [*function.loads(PARAMETER)]
    for rewrite in call.rewrites:  # A conditional that an earlier run wrote goes.
        wanting = [node for node in wanting if rewrite.anchor not in tree.parents(node)]
    for rewrite in plan.rewrites:
        wanting += [
            edit.node for edit in rewrite.fix.edits if rewrite.keep or "$given" in edit.text
        ]
    if stores:  # The store may follow the base's ``__init__``.
        wanting += function.calls_of("__init__")
    for node in wanting:
        if flow.is_deferred(node, function.node) or tree.end(node) > tree.start(call.statement):
            return False
    return not flow.loops(call.statement, function.node)


def _free_name(call: HelperCall) -> str:
    numbered = map("groups_{}".format, itertools.count(2))
    for name in itertools.chain([PARAMETER, "groups", "resolved_groups"], numbered):
        if name != call.given and not call.scope.uses(name) and name not in call.scope.parameters:
            break
    return name


def _owner(call: HelperCall) -> str:
    """What a caller passes the collection to: a function, or a class."""
    function = call.rewrites[0].origin.holder if "." not in call.given else None
    function = function or call.scope.outermost
    if not function.cls:
        return function.name
    if function.name == "__init__" or "." in call.given or function.first_parameter == "ctx":
        return function.cls.name
    return f"{function.cls.name}.{function.name}"
