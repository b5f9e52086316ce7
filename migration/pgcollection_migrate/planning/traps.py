"""Where an accessor and ``resolve_process_groups`` would answer differently."""

from __future__ import annotations

import ast
import enum
import re
from functools import cached_property

from pgcollection import accessors
from pgcollection.accessors import Reads
from pgcollection_migrate.analysis.project import COLLECTION, SHIM, STATE, External, Value
from pgcollection_migrate.analysis.reads import Finder, Read
from pgcollection_migrate.analysis.rules import Rule
from pgcollection_migrate.planning import lifecycle
from pgcollection_migrate.planning.patches import PATCHERS, patched
from pgcollection_migrate.planning.reasons import Reason
from pgcollection_migrate.planning.translate import Translation, translate
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import called_name, dotted, is_none
from pgcollection_migrate.syntax.scopes import Scope

_NEEDS_DISTRIBUTED = re.compile(
    r"get_(global_rank|rank|world_size)|all_(gather|reduce|to_all)\w*|barrier|broadcast\w*"
    r"|(gather|reduce|scatter)\w*|i?send|i?recv|new_group"
)
_GRID = (STATE, COLLECTION)
_CATCHES_ASSERTION = re.compile(rb"(except|suppress)[^:\n]*AssertionError")


class Ready(enum.IntEnum):
    """What is known to be initialised."""

    NOTHING = 0
    DISTRIBUTED = 1
    GRID = 2


class Traps:
    def __init__(self, finder: Finder) -> None:
        self.finder = finder
        self.project = finder.project
        self._proofs: dict[Scope, list[tuple[ast.stmt, Ready]]] = {}

    def of(self, read: Read, translation: Translation) -> list[Reason]:
        """Every way in which the helper may differ from this read when nothing is passed."""
        found = []
        caught = flow.caught(read.module, read.node, read.scope.outermost.node)
        if not caught & {"Exception", "BaseException"} and (
            ("AssertionError" in caught) != ("RuntimeError" in caught)
        ):
            found.append(Reason.USED_AS_TEST)
        needed = _needs(read, translation)
        if needed and self._ready(read) < needed:
            tested = caught or not translation.asserts or _is_tested(read)
            found.append(Reason.USED_AS_TEST if tested else Reason.EARLY_ANSWER)
        optional = translation.field in accessors.ASSERTED_OPTIONAL_FIELDS
        if optional and translation.reads is Reads.GROUP and translation.asserts:
            found.append(Reason.USED_AS_TEST if caught else Reason.OPTIONAL_GROUP)
        if read.scope.outermost in self._under_handler:
            found.append(Reason.CAUGHT_BY_CALLER)
        return found + self.bypassed(read, translation)

    def has_grid(self, read: Read) -> bool:
        """Whether the function would fail anyway, were there no grid when the read runs."""
        return self._ready(read) is Ready.GRID

    @property
    def shim_is_mocked(self) -> bool:
        """The helper reads the globals itself, and so would go round the mock."""
        return any(target.name in (COLLECTION, f"{COLLECTION}.{SHIM}") for _, target in self._mocks)

    def bypassed(self, read: Read, translation: Translation) -> list[Reason]:
        """The project's own say in the answer, which any use of a collection goes round."""
        field = _axis(translation.field)
        counts = translation.reads not in (Reads.GROUP, Reads.FIRST, Reads.MEMBERS)
        overridden = read.accessor in self._overridden or (counts and field in self._overridden)
        overridden = overridden or self._has_mock_module(read)
        return [Reason.OVERRIDDEN] * overridden + [Reason.WRAPPER] * read.indirect

    @cached_property
    def _overridden(self) -> set[str | None]:
        """The fields whose size or rank the project sets, and the accessors that it replaces."""
        found: set[str | None] = set()
        for setter, field in accessors.SETTERS.items():
            places = self.project.references(setter) if field else ()
            if any(self.project.member_of_state(*place) == setter for place in places):
                found.add(field)
        for module in self.project.modules.values():
            for read in self.finder.reads(module):
                if lifecycle.is_write(read):
                    found.add(accessors.STATE_GLOBALS.get(read.accessor, read.accessor))
        for _, target in self._mocks:
            if accessor := accessors.ACCESSORS.get(target.member):
                found |= {target.member, _axis(accessor.field or "")}  # Accessors call each other.
        return found

    @cached_property
    def _mocks(self) -> set[tuple[Value, External]]:
        """The ways to the global grid that the project patches, each with where it does."""
        found = set()
        words = [name.encode() for name in PATCHERS]
        for module in self.project.modules.values():
            likely = self.finder.may_read(module) or module.mentions("ProcessGroupCollection")
            if likely and (lines := module.lines_with(words)) and self.project.parses(module):
                for node in module.walk(module.tree, lines):
                    if isinstance(node, ast.Call):
                        owner, target = patched(self.project, module, node)
                        if isinstance(target, External) and target.name.startswith(_GRID):
                            found.add((owner, External(target.name)))
        return found

    def _has_mock_module(self, read: Read) -> bool:
        """A mock in Megatron's own package reaches only the imports that run after it."""
        path = read.module.path
        owners: list[Value] = [path.parent if path.stem == "__init__" else path.with_suffix("")]
        bindings = read.scope.lookup(dotted(read.node).partition(".")[0])
        if any(binding.scope.is_function for binding in bindings):
            owners.append(External("megatron.core"))
        return any((owner, External(STATE)) in self._mocks for owner in owners)

    @cached_property
    def _under_handler(self) -> set[Scope]:
        """The functions that a ``try`` with a handler for AssertionError calls, at any depth."""
        calls = []
        for module in self.project.mentioning(b"AssertionError"):
            catches = _CATCHES_ASSERTION.search(module.data) and not lifecycle.holds_tests(module)
            if catches and self.project.parses(module):
                for node in module.walk(module.tree, module.lines_with([b"AssertionError"])):
                    if isinstance(node, ast.Try | ast.With):
                        calls += [
                            (module, call)
                            for call in module.walk(node)
                            if isinstance(call, ast.Call)
                            and _catches_only_assertion(flow.caught(module, call, node))
                        ]
        found: set[Scope] = set()
        for module, call in calls:
            callee = self.project.resolve(module, call.func)
            if dotted(call.func).startswith("self."):
                callee = self.project.member(module.scope_of(call).outermost.cls, called_name(call))
            if isinstance(callee, Scope) and callee.is_class:
                callee = self.project.member(callee, "__init__")
            if isinstance(callee, Scope) and callee not in found:
                found.add(callee)
                calls += [(callee.module, inner) for inner in callee.calls]
        return found

    def _ready(self, read: Read) -> Ready:
        """What must be initialised when the read runs, or the function would fail anyway."""
        module, outermost = read.module, read.scope.outermost
        known = [
            self._tested(read, *condition)
            for condition in flow.conditions(module, read.node, read.scope.named.node)
        ]
        if not lifecycle.may_initialize(outermost):
            known += [
                ready
                for scope in read.scope.outwards()
                if scope.is_function
                for statement, ready in self._proofs_in(scope)
                if _comes_with(read, scope, statement)
            ]
        return max(known, default=Ready.NOTHING)

    def _tested(self, read: Read, test: ast.expr, truth: bool) -> Ready:
        name = self.project.external_name(read.module, getattr(test, "func", None))
        if name == "torch.distributed.is_initialized":
            return Ready.DISTRIBUTED if truth else Ready.NOTHING
        if (exists := lifecycle.asks_for_grid(self.project, read.module, test)) is not None:
            return Ready.GRID if exists == truth else Ready.NOTHING
        if isinstance(test, ast.Compare) and getattr(test.comparators[0], "value", None) == 1:
            above_one = isinstance(test.ops[0], ast.Gt if truth else ast.LtE)
            if above_one and self._is_size(read.scope, test.left):
                return Ready.DISTRIBUTED
        return Ready.NOTHING

    def _is_size(self, scope: Scope, node: ast.expr) -> bool:
        bindings = scope.lookup(node.id, node) if isinstance(node, ast.Name) else []
        return all(
            self.project.member_of_state(scope.module, getattr(value, "func", None))
            in accessors.ANSWER_BEFORE_DISTRIBUTED
            for value in [binding.value for binding in bindings] or [node]
        )

    def _proofs_in(self, scope: Scope) -> list[tuple[ast.stmt, Ready]]:
        """The statements that raise unless something is initialised."""
        if scope not in self._proofs:
            module = scope.module
            reads = (read for read in self.finder.reads(module) if read.scope is scope)
            nodes = [(read.node, Ready.GRID) for read in reads if self._raises(read)]
            nodes += [
                (call, Ready.DISTRIBUTED)
                for call in scope.calls
                if _NEEDS_DISTRIBUTED.fullmatch(called_name(call))
                and self.project.external_name(module, call.func).startswith("torch.distributed.")
                and module.scope_of(call) is scope
            ]
            self._proofs[scope] = [
                (module.statement(node), ready)
                for node, ready in nodes
                if flow.always_runs(module, node)
                and not flow.is_elif(module, module.statement(node))
            ]
        return self._proofs[scope]

    def _raises(self, read: Read) -> bool:
        if read.rule is Rule.FALLBACK:
            return True
        translation = translate(read)
        return (
            isinstance(translation, Translation)
            and not _needs(read, translation)
            and Reason.OVERRIDDEN not in self.bypassed(read, translation)
        )


def _axis(field: str) -> str:
    """The name under which the setters know a field's group."""
    return field.removesuffix("_gtp_remat").replace("dp_cp", "dp")


def _needs(read: Read, translation: Translation) -> Ready:
    """What must be initialised for the accessor not to give a stand-in answer."""
    if not translation.asserts or read.accessor in accessors.ANSWER_BEFORE_GRID:
        return Ready.GRID
    if read.accessor in accessors.ANSWER_BEFORE_DISTRIBUTED:
        return Ready.DISTRIBUTED
    return Ready.NOTHING


def _comes_with(read: Read, scope: Scope, proof: ast.stmt) -> bool:
    """Whether ``proof`` has run before the read, or is sure to run soon after it."""
    module = read.module
    place = module.start(read.node)
    if not module.start(flow.block_of(module, proof)[0]) <= place < flow.block_end(module, proof):
        return False
    if module.start(proof) <= place:
        return True
    return not (
        read.scope.named is not scope
        or flow.is_deferred(module, read.node)
        or flow.caught(module, proof, scope.node)
        or flow.may_leave(module, place, module.start(proof), scope.statements)
        or "yield" in module.slice(place, module.start(proof))
    )


def _is_tested(read: Read) -> bool:
    """``size() or 1``, and ``size() is None``."""
    parent = read.module.parent(read.call or read.node)
    if isinstance(parent, ast.Compare):
        return is_none(parent.comparators[0])
    return isinstance(parent, ast.BoolOp) and read.rule is Rule.COORDINATE


def _catches_only_assertion(caught: set[str]) -> bool:
    return "AssertionError" in caught and not caught & {"RuntimeError", "Exception"}
