"""What a rule is given, and what it gives back."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import ClassVar

from pgcollection_migrate.analysis import fallbacks, values
from pgcollection_migrate.analysis.calls import CallGraph, Invocation
from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.origins import Origins
from pgcollection_migrate.analysis.project import STATE, External, Project
from pgcollection_migrate.edits import Fix
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.releases import Releases
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.scopes import scope_of
from pgcollection_migrate.syntax.tree import argument, dotted

_IGNORE = re.compile(r"#\s*pgcollection:\s*ignore(?:\[([^\]]*)\])?(?![\w\[])")


class Codebase:
    """The analyses of one state of a project, which share their caches."""

    def __init__(self, project: Project, releases: Releases, ignore: Collection[str] = ()) -> None:
        self.project, self.releases, self.ignore = project, releases, ignore
        self.hierarchy = Hierarchy(project)
        self.calls = CallGraph(self.hierarchy)
        self.origins = Origins(self.calls, releases.names)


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


@dataclasses.dataclass(eq=False)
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

    def __post_init__(self) -> None:
        rule = self.rule
        self.field = self.field and rule.codebase.releases.plainest(self.field)
        self.scope = scope_of(self.reference.node)
        self.module = self.scope.module
        #: The call, or else the name.
        self.node = self.reference.call or self.reference.node
        #: What stays the same while its lines move.
        self.key = self.module.path, self.scope.qualname, self.name

        tested = self.handed_on
        if rule.is_read:
            tested = fallbacks.missing_groups(self.node, gives_group=rule.gives_group)
        #: The groups, one of which is missing whenever the read runs.
        self.guards = [] if any(map(fallbacks.is_flag, tested)) else list(tested)
        self.guarded = rule.is_guarded or bool(self.guards)
        #: Whether it never runs for a caller that passes a whole collection.
        self.is_guarded_by_collection = rule.is_guarded or fallbacks.are_of_collection(self.guards)
        #: Whether it needs an entry on the allowlist.
        self.counts = not (self.guarded or rule.is_note)
        #: Until version 3 of the allowlist, a flag such as ``is_expert_group`` guarded a read.
        self.since = 3 if self.is_newer or tested else rule.since

    @property
    def is_silenced(self) -> bool:
        """By the settings, or a comment on a line of the call or on the first of its statement."""
        module, node, code = self.module, self.node, self.rule.code
        if code in self.rule.codebase.ignore or ".".join(module.import_path.parts[-3:]) == STATE:
            return True
        if b"pgcollection:" not in module.data:
            return False
        for line in {tree.statement(node).lineno, *range(node.lineno, tree.last_line(node) + 1)}:
            for match in _IGNORE.finditer(module.comments.get(line, "")):
                if match[1] is None or code in re.split(r"[\s,]+", match[1].upper()):
                    return True
        return False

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
