"""Collections that the project already makes from the globals, often of only a few fields."""

import ast
import dataclasses
from collections.abc import Iterator

from pgcollection.accessors import FIELDS
from pgcollection_migrate.analysis import guards
from pgcollection_migrate.analysis.project import COLLECTION, RESOLVE, SHIM, Project
from pgcollection_migrate.syntax import flow, nodes, tree
from pgcollection_migrate.syntax.nodes import argument, called_name, dotted, keyword
from pgcollection_migrate.syntax.scopes import Scope, scope_of

#: Among the fields that a collection holds or some code needs: every one.
ANY_FIELD = "*"


@dataclasses.dataclass(frozen=True)
class Fallback:
    """A call of ``use_mpu_process_groups`` or of ``resolve_process_groups``."""

    call: ast.Call

    @property
    def listing(self) -> ast.expr | None:
        """The argument that names the fields. Without one, the shim gives them all."""
        if called_name(self.call) == RESOLVE:
            return keyword(self.call, "required") or self.call
        given = argument(self.call, 0) or keyword(self.call, "required_pgs")
        given = given or keyword(self.call, None)
        return None if nodes.is_none(given) else given

    @property
    def holds(self) -> tuple[str, ...]:
        return tuple(nodes.strings(self.listing)) if self.listing else (ANY_FIELD,)

    @property
    def variable(self) -> str:
        """The name or attribute to which the result is assigned, or ""."""
        node: ast.AST = self.call
        while isinstance(tree.parent(node), ast.IfExp | ast.BoolOp):
            node = tree.parent(node)
        return dotted(tree.target_of(node))

    @property
    def statement(self) -> ast.stmt:
        """The statement after which the variable holds a collection, whatever was given."""
        assignment = tree.statement(self.call)
        test = tree.parent(assignment)
        is_own_test = isinstance(test, ast.If) and guards.tests_only(test.test, self.variable)
        return flow.head(test) if is_own_test else assignment

    @property
    def is_handed_on(self) -> bool:
        """Whether other code may see the result whole, and not just its fields."""
        scope, end = scope_of(self.call), tree.end(self.statement)
        users: list[ast.expr] = [self.call]
        if self.variable.isidentifier() and scope.is_function:
            users = [use for use in scope.loads(self.variable) if tree.start(use) > end]
        return any(nodes.last_name(tree.parent(use)) not in FIELDS for use in users)


def fallbacks_in(function: Scope, variable: str) -> list[Fallback]:
    """Those that a function itself assigns to a variable."""
    found = map(Fallback, function.calls_of(SHIM, RESOLVE))
    return [item for item in found if item.variable == variable and scope_of(item.call) is function]


def partial_collections(project: Project) -> Iterator[set[str]]:
    """The fields of each collection that is at large in the project, and may not hold all.

    Megatron builds its layers from specs, so where one of them ends up cannot be followed.
    """
    for call in project.calls_of(SHIM, RESOLVE, "ProcessGroupCollection"):
        made, scope = Fallback(call), scope_of(call)
        if scope.module.holds_tests:
            continue
        if project.external(call.func).name == COLLECTION:
            later = {field for field in FIELDS if f"{made.variable}.{field}" in scope.bindings}
            yield later | {item.arg for item in call.keywords if item.arg}
        elif called_name(call) in (SHIM, RESOLVE) and made.listing and made.is_handed_on:
            yield set(made.holds)
