"""What a rule is given, and what it gives back."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from pgcollection_migrate.analysis import fallbacks, values
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.analysis.project import External
from pgcollection_migrate.edits import Fix
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.syntax.nodes import argument, dotted
from pgcollection_migrate.syntax.scopes import Module, Scope, scope_of


@dataclasses.dataclass(frozen=True, eq=False)
class Reference:
    """A name or an attribute that is spelt as one of a rule's words, or as an alias of one."""

    node: ast.expr
    #: The call in which it is what is called.
    call: ast.Call | None
    #: Its full dotted name, if it stands for something outside the project, and otherwise "".
    target: str = ""
    #: Whether code of the project decides at run time whether to hand that out.
    indirect: bool = False

    @property
    def member(self) -> str:
        """Its name within ``parallel_state``, or ""."""
        return External(self.target).member


@dataclasses.dataclass(frozen=True, eq=False)
class Violation:
    rule: MigrationRule
    reference: Reference
    #: The accessor or the callee, as the report and the allowlist name it.
    name: str
    #: The field of a collection that holds what is read.
    field: str | None = None
    #: For a call that omits its group, what it reaches.
    invocation: Invocation | None = None
    #: Whether a rule older than version 3 of the allowlist only finds it since then.
    is_newer: bool = False
    #: For a call, the function's own optional parameters that it hands on as the group.
    handed_on: Sequence[ast.expr] = ()

    @cached_property
    def scope(self) -> Scope:
        return scope_of(self.reference.node)

    @property
    def module(self) -> Module:
        return self.scope.module

    @property
    def node(self) -> ast.expr:
        """The call, or else the name."""
        return self.reference.call or self.reference.node

    @property
    def key(self) -> tuple[Path, str, str]:
        """What stays the same while its lines move."""
        return self.module.path, self.scope.qualname, self.name

    @cached_property
    def _tested(self) -> list[ast.expr]:
        if self.rule.is_read:
            return fallbacks.missing_groups(self.node, gives_group=self.rule.gives_group)
        return list(self.handed_on)

    @cached_property
    def guards(self) -> list[ast.expr]:
        """The groups, one of which is missing whenever the read runs."""
        return [] if any(map(fallbacks.is_flag, self._tested)) else self._tested

    @property
    def guarded(self) -> bool:
        return self.rule.is_guarded or bool(self.guards)

    @property
    def is_guarded_by_collection(self) -> bool:
        """Whether it never runs for a caller that passes a whole collection."""
        return self.rule.is_guarded or fallbacks.are_of_collection(self.guards)

    @property
    def triggers(self) -> list[Invocation]:
        """For the fallback of a single group: the calls of its function that leave that out."""
        function, found = self.scope.named, []
        for name in map(dotted, self.guards):
            if name not in function.parameters or self.is_guarded_by_collection:
                continue
            position = function.position(name)
            for caller in self.rule.codebase.calls.callers(function):
                is_omitted = caller.call and caller.passes(name, position) is False
                if is_omitted or values.may_be_none(caller.argument(name, position)):
                    found.append(caller)
        return found

    @property
    def counts(self) -> bool:
        """Whether it needs an entry on the allowlist."""
        return not (self.guarded or self.rule.is_note)

    @property
    def since(self) -> int:
        """Until version 3 of the allowlist, a flag such as ``is_expert_group`` guarded a read."""
        return 3 if self.is_newer or self._tested else self.rule.since

    @cached_property
    def place(self) -> tuple[int, int]:
        """The line and the column of the name."""
        node, module = self.reference.node, self.module
        if isinstance(node, ast.Attribute):
            return module.place(module.end(node) - len(node.attr.encode()))
        if isinstance(node, ast.Call):  # ``getattr(mpu, name)``
            node = argument(node, 1) or node
        return module.place(module.start(node))


class MigrationRule:
    """The docstring of a subclass is what ``explain`` prints.

    Where several rules match one reference, that with the highest code reports it.
    """

    #: A code never changes its meaning.
    code: ClassVar[str]
    name: ClassVar[str]
    #: What ``check`` prints.
    text: ClassVar[str] = "`{name}` reaches the global grid; {advice}"
    #: Why its findings are left, if it has no ``fix`` of its own.
    reason: ClassVar[Reason]
    #: False for a call that leaves it to the callee to read the global grid.
    is_read: ClassVar[bool] = True
    #: Whether the read gives a group, so that ``x or read()`` shows ``x`` to be one.
    gives_group: ClassVar[bool] = False
    #: Whether it only ever runs when no group was passed.
    is_guarded: ClassVar[bool] = False
    #: Whether it is only ever a remark, which fails nothing.
    is_note: ClassVar[bool] = False
    #: The first version of the allowlist that has its findings. Under an older one they only warn.
    since: ClassVar[int] = 1
    #: The last names of what ``check`` looks for. A file that has none of them is not parsed.
    words: ClassVar[Iterable[str]] = ()

    def __init__(self, codebase: Codebase) -> None:
        self.codebase = codebase

    def check(self, reference: Reference) -> Violation | None:
        """The violation, if this use of some rule's word is one."""
        return None

    def search(self, earlier: list[Violation]) -> Iterable[Violation]:
        """The violations that no fixed word leads to, given those of the earlier codes."""
        return ()

    def at_call(self, call: Invocation, field: str | None = None, newer: bool = False) -> Violation:
        return Violation(self, Reference(call.node, call.call), call.name, field, call, newer)

    def fix(self, violation: Violation) -> Fix | Reason:
        """What to write, or why nothing can be."""
        return self.reason

    def message(self, violation: Violation) -> str:
        return self.text.format(name=violation.name, advice=self.advice(violation))

    def advice(self, violation: Violation) -> str:
        if violation.field:
            return f"use `pg_collection.{violation.field}`"
        return "take a `pg_collection` from the caller"
