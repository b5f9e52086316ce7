"""Where a collection, or the helper, would answer differently from the old code."""

import ast
from collections.abc import Iterator

from pgcollection.accessors import ACCESSORS, FIELDS, SETTERS, STATE_GLOBALS, Reads
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.fallbacks import ANY_FIELD, Fallback
from pgcollection_migrate.analysis.origins import Origin
from pgcollection_migrate.analysis.patches import patched
from pgcollection_migrate.analysis.project import COLLECTION, RESOLVE, SHIM, STATE, Project
from pgcollection_migrate.edits import Fix
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.search import memoized
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.scopes import scope_of
from pgcollection_migrate.syntax.tree import argument, called_name, dotted, last_name


def differences(site: Violation, fix: Fix, origin: Origin) -> Iterator[reasons.Reason]:
    node, function, project = site.node, site.scope.outermost, site.rule.codebase.project
    for field in fix.fields + [ANY_FIELD] * fix.hands_on:
        if ANY_FIELD not in origin.holds:
            if field not in origin.holds:
                yield reasons.FALLBACK_LACKS_IT
        elif not (origin.is_as_passed or function.uses(f"{origin.text}.{field}")):
            # Code that asks whether its collection has a field knows that it may not.
            probed = [dotted(argument(call, 0)) for call in function.calls_of("getattr", "hasattr")]
            if field != ANY_FIELD and origin.text in probed:
                yield reasons.FALLBACK_LACKS_IT
            elif any(field not in held for held in _partial_collections(project)):
                yield reasons.DOUBTFUL_COLLECTION
    if not (fix.fields or site.rule.is_read):
        return
    if site.reference.indirect or (function.name in ACCESSORS and function.cls is None):
        yield reasons.WRAPPER
    if _is_overridden(project, site):
        yield reasons.OVERRIDDEN
    # Without a grid, the helper raises both kinds of error, and maybe above the ``try``.
    for error in function.spelt("AssertionError") + function.spelt("RuntimeError"):
        catcher = tree.statement(error)
        is_caught = isinstance(catcher, ast.Try | ast.With) and flow.leads_to(catcher.body[0], node)
        if is_caught and origin.is_optional:
            yield reasons.USED_AS_TEST


@memoized
def _partial_collections(project: Project) -> list[set[str]]:
    """The fields of each collection that is at large in the project, and may not hold all.

    Megatron builds its layers from specs, so where one of them ends up cannot be followed.
    """
    found = []
    for call in project.calls_of(SHIM, RESOLVE, "ProcessGroupCollection"):
        made, scope = Fallback(call), scope_of(call)
        if scope.module.holds_tests:
            continue
        if project.external(call.func).name == COLLECTION:
            later = {field for field in FIELDS if f"{made.variable}.{field}" in scope.bindings}
            found.append(later | {item.arg for item in call.keywords if item.arg})
        elif called_name(call) in (SHIM, RESOLVE) and made.listing:
            uses: list[ast.expr] = [call]
            if made.variable.isidentifier() and scope.is_function:
                end = tree.end(made.statement)
                uses = [use for use in scope.loads(made.variable) if tree.start(use) > end]
            if any(last_name(tree.parent(use)) not in FIELDS for use in uses):  # It goes on whole.
                found.append(set(made.holds))
    return found


def _is_overridden(project: Project, site: Violation) -> bool:
    if _is_patched(project, dotted(site.reference.node).partition(".")[0], STATE):
        return True  # The whole module is replaced.
    if site.field is None:
        return False
    accessor = ACCESSORS.get(site.name)
    if accessor and accessor.reads in (Reads.GROUP, Reads.FIRST, Reads.MEMBERS):
        return _is_patched(project, site.name, f"{STATE}.{site.name}")
    return _is_axis_overridden(project, _axis(site.field))


def _is_patched(project: Project, name: str, target: str) -> bool:
    return any(getattr(value, "name", "") == target for value in patched(project, name).values())


@memoized
def _is_axis_overridden(project: Project, axis: str) -> bool:
    """Accessors call each other, so a patch or a setter reaches all those of its group."""
    for name, field in SETTERS.items():
        for node in project.references(name) if field == axis else ():
            is_megatrons = project.external(node).member == name
            if is_megatrons and not project.serves_tests(scope_of(node).module):
                return True
    fields = {name: accessor.field for name, accessor in ACCESSORS.items()} | {**STATE_GLOBALS}
    names = [name for name, field in fields.items() if _axis(field or "") == axis]
    return any(_is_patched(project, name, f"{STATE}.{name}") for name in names)


def _axis(field: str) -> str:
    """The name under which the setters know a field's group."""
    return field.removesuffix("_gtp_remat").replace("dp_cp", "dp")
