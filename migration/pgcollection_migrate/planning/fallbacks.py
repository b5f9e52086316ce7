"""Collections that the project already makes from the globals, often of only a few fields."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Callable, Iterator
from functools import cached_property

from pgcollection.accessors import FIELDS
from pgcollection_migrate.analysis.project import COLLECTION
from pgcollection_migrate.analysis.reads import Finder, Read
from pgcollection_migrate.analysis.rules import Rule
from pgcollection_migrate.planning import lifecycle
from pgcollection_migrate.planning.translate import is_portable
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import dotted, is_none, keyword, strings
from pgcollection_migrate.syntax.scopes import Module, Scope
from pgcollection_migrate.syntax.source import Placed

#: Among the fields that a function needs: it hands the collection on, so any may be read.
ANY_FIELD = "*"
#: Without a grid, the shim raises for these on every release. For most others it gives None.
_ASSERTED_BY_SHIM = frozenset({"dp", "dp_cp", "intra_dp_cp"})


@dataclasses.dataclass(frozen=True, eq=False)
class Fallback:
    """A call of ``use_mpu_process_groups`` or of ``resolve_process_groups``."""

    read: Read
    call: ast.Call
    #: Whether the grid is known, or assumed, to exist wherever a read runs.
    has_grid: Callable[[Read], bool]
    is_mocked: bool

    @cached_property
    def listing(self) -> ast.expr | None:
        """The argument that names the fields. Without one, the shim gives them all."""
        if self.read.rule is Rule.FALLBACK:
            return keyword(self.call, "required") or self.call
        given = [*self.call.args, *(item.value for item in self.call.keywords)]
        return given[0] if given and not is_none(given[0]) else None

    @cached_property
    def variable(self) -> str:
        """The name or attribute to which the result is assigned, or ""."""
        return _assigned_to(self.read.module, self.call)

    @cached_property
    def escapes(self) -> bool:
        """Whether anything but this function's own ``variable.field`` may see the result."""
        return _escapes(self.read.scope, self.call)

    @cached_property
    def fields(self) -> list[str] | None:
        """The fields that are taken from it, or None where that is not known."""
        if self.listing is not None:
            return strings(self.listing)
        if self.escapes:
            return None
        module = self.read.module
        uses = module.uses(self.variable, self.read.scope.node) if self.variable else [self.call]
        names = (getattr(module.parent(use), "attr", "") for use in uses)
        return list(dict.fromkeys(filter(None, names))) or None

    @cached_property
    def can_be_helper(self) -> bool:
        """The shim gives None for a missing grid, where the helper raises. Is that relied on?"""
        if self.read.rule is Rule.FALLBACK:
            return True
        if self.read.indirect or self.is_mocked:
            return False
        if not self.fields or not all(map(is_portable, self.fields)):
            return False
        function = self.read.scope.outermost
        if flow.caught(function.module, self.call, function.node):
            return False
        field = rf"[\w.]*\.(?:{'|'.join(self.fields)})(?:_group)?(?![\w.])"
        tested = rf"{field} (?:is|or|and)\b|\b(?:if|not|and|or) {field}|get_pg_\w+\(\s*{field}"
        if re.search(tested, (function.cls or function).text):
            return False
        return self._needs_a_grid() or self.has_grid(self.read)

    def _needs_a_grid(self) -> bool:
        """Whether the shim itself raises without one, or the code always goes on to need a group.

        Where the author tests for a missing collection, any use shows the need. ``x or shim()``
        shows nothing: ``fix`` itself writes that in order to keep the shim.
        """
        if self.listing is None or not _ASSERTED_BY_SHIM.isdisjoint(self.fields or ()):
            return True
        module, scope = self.read.module, self.read.scope
        is_hand_written = isinstance(self.idiom, ast.If | ast.IfExp)
        if is_hand_written and not self.variable.isidentifier():
            return True  # It is stored or handed on at once.
        if not self.variable:
            return _asks_a_group(module, self.call)
        if len(scope.bindings.get(self.variable, ())) > 1 + bool(scope.parameter(self.variable)):
            return False
        made = module.end(self.idiom or self.call)
        uses = module.spelt(self.variable.rpartition(".")[2])
        return any(
            flow.always_runs(module, use)
            and module.start(flow.block_of(module, statement)[0]) < made < module.start(use)
            and not flow.is_elif(module, statement)
            and not flow.may_leave(module, made, module.start(use), scope.statements)
            for use in uses
            if dotted(use) == self.variable
            and module.scope_of(use) is scope
            and (is_hand_written or _asks_a_group(module, use))
            and (statement := module.statement(use))
        )

    @cached_property
    def idiom(self) -> Placed | None:
        """The whole of ``if x is None: x = shim()``, its ternary or ``x or shim()``."""
        if len(self.read.guards) != 1:
            return None
        module, given = self.read.module, dotted(self.read.guards[0])
        parent = module.parent(self.call)
        if isinstance(parent, ast.BoolOp):
            return parent if [*map(dotted, parent.values)] == [given, ""] else None
        if isinstance(parent, ast.IfExp):
            plain = given in (dotted(parent.body), dotted(parent.orelse))
            return parent if plain and tests_only(parent.test, given) else None
        test = module.parent(parent)
        if isinstance(parent, ast.Assign) and isinstance(test, ast.If) and self.variable == given:
            alone = test.body == [parent] and not test.orelse and not flow.is_elif(module, test)
            return test if alone and tests_only(test.test, given) else None
        return None

    def can_supply(self, field: str) -> bool:
        """Whether it holds the field, or its list can be lengthened to."""
        if self.listing is None and not self.can_be_helper:
            return True
        return self.fields is not None and (
            field in self.fields or (self.can_be_helper and field != ANY_FIELD)
        )


def tests_only(test: ast.expr, name: str) -> bool:
    """Whether a test asks nothing but whether ``name`` is None."""
    (fact, _), *others = flow.split(test, True)
    if isinstance(fact, ast.Compare) and is_none(fact.comparators[0]):
        fact = fact.left
    return not others and dotted(fact) == name


class Fallbacks:
    def __init__(
        self, finder: Finder, has_grid: Callable[[Read], bool], *, is_mocked: bool
    ) -> None:
        self.finder = finder
        self._is_mocked = is_mocked
        self._has_grid = has_grid
        self._found: dict[Module, dict[Read, Fallback]] = {}

    def of(self, module: Module) -> dict[Read, Fallback]:
        if module not in self._found:
            self._found[module] = {
                read: Fallback(read, read.call, self._has_grid, self._is_mocked)
                for read in self.finder.reads(module)
                if read.call and read.rule in (Rule.SHIM, Rule.FALLBACK)
            }
        return self._found[module]

    def feeding(self, function: Scope, *variables: str) -> tuple[Fallback, ...]:
        return tuple(
            fallback
            for read, fallback in self.of(function.module).items()
            if read.scope is function and fallback.variable in variables
        )

    def may_lack(self, field: str, own: tuple[Fallback, ...]) -> bool:
        """Whether a collection without this field is at large in the project.

        Megatron builds its layers from specs, so where one ends up cannot be followed.
        """
        calls = {fallback.call for fallback in own}
        return any(call not in calls and field not in held for call, held in self._listed) or any(
            field not in held for held in self._hand_built
        )

    @cached_property
    def _listed(self) -> list[tuple[ast.Call, list[str]]]:
        return [
            (fallback.call, fallback.fields or [])
            for module in self._modules()
            for fallback in self.of(module).values()
            if fallback.listing is not None and fallback.escapes
        ]

    @cached_property
    def _hand_built(self) -> list[set[str | None]]:
        project, found = self.finder.project, []
        for module in self._modules():
            if b"ProcessGroupCollection(" in module.data and project.parses(module):
                lines = module.lines_with([b"ProcessGroupCollection"])
                for call in module.walk(module.tree, lines):
                    if isinstance(call, ast.Call) and (
                        project.external_name(module, call.func) == COLLECTION
                    ):
                        prefix = f"{_assigned_to(module, call)}."
                        later = {
                            name.removeprefix(prefix) for name in module.scope_of(call).bindings
                        }
                        found.append({item.arg for item in call.keywords} | (later & {*FIELDS}))
        return found

    def _modules(self) -> Iterator[Module]:
        modules = self.finder.project.modules.values()
        return (module for module in modules if not lifecycle.holds_tests(module))


def _asks_a_group(module: Module, collection: ast.expr) -> bool:
    """As in ``collection.tp.size()``."""
    field = module.parent(collection)
    return getattr(field, "attr", "") in FIELDS and isinstance(module.parent(field), ast.Attribute)


def _assigned_to(module: Module, call: ast.Call) -> str:
    parent = module.parent(call)
    while isinstance(parent, ast.IfExp | ast.BoolOp):
        parent = module.parent(parent)
    if isinstance(parent, ast.Assign) and len(parent.targets) == 1:
        return dotted(parent.targets[0])
    return dotted(parent.target) if isinstance(parent, ast.AnnAssign) else ""


def _escapes(scope: Scope, call: ast.Call) -> bool:
    module = scope.module
    variable = _assigned_to(module, call)
    if not variable.isidentifier() or not scope.is_function:
        return getattr(module.parent(call), "attr", "") not in FIELDS
    statement = module.statement(call)
    for use in module.uses(variable, scope.node):
        parent = module.parent(use)
        harmless = (
            getattr(parent, "attr", "") in FIELDS
            or isinstance(use.ctx, ast.Store)
            or isinstance(parent, ast.Compare | ast.UnaryOp | ast.If)
            or use is getattr(parent, "test", None)
            or module.statement(use) is statement
            or (
                isinstance(parent, ast.Call)
                and getattr(parent.func, "id", "").startswith("resolve_")
            )
        )
        if not harmless:
            return True
    return False
