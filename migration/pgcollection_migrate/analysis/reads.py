"""Find every use of the global grid in a file."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Collection, Iterator

from pgcollection import accessors
from pgcollection.accessors import ACCESSORS, Reads
from pgcollection_migrate.analysis import guards
from pgcollection_migrate.analysis.project import (
    COLLECTION,
    PUBLIC_NAMES,
    RESOLVE,
    SHIM,
    STATE,
    External,
    Project,
)
from pgcollection_migrate.analysis.rules import Rule
from pgcollection_migrate.syntax.nodes import called_name, dotted, last_name, string
from pgcollection_migrate.syntax.scopes import Module, Scope
from pgcollection_migrate.syntax.source import last_line

_PRIVATE = {**accessors.GROUP_GLOBALS, **accessors.RANKS_GLOBALS, **accessors.STATE_GLOBALS}
_MODULE_NAMES = ("parallel_state", "mpu")
#: Calls that take the module to look at it or to patch it, and not to read the grid.
_INSPECTORS = re.compile(r"[a-z]*attr|dir|isinstance|object|multiple|print|reload|getmembers|id")
_IGNORE = re.compile(r"#\s*pgcollection:\s*ignore(?:\[([^\]]*)\])?(?![\w\[])")


@dataclasses.dataclass(frozen=True, eq=False)
class Read:
    """One use of the global grid. ``node`` names the accessor, and ``call`` calls it."""

    scope: Scope
    node: ast.expr
    call: ast.Call | None
    accessor: str
    rule: Rule
    field: str | None
    #: The groups, one of which is missing whenever the read runs.
    guards: tuple[ast.expr, ...]
    indirect: bool

    @property
    def module(self) -> Module:
        return self.scope.module

    @property
    def guarded(self) -> bool:
        return bool(self.guards) or self.rule is Rule.FALLBACK

    @property
    def place(self) -> tuple[int, int]:
        """Where the accessor's name stands."""
        node, module = self.node, self.module
        if isinstance(node, ast.Attribute):
            return module.place(module.end(node) - len(node.attr.encode()))
        return module.place(module.start(node.args[1] if _is_getattr(node) else node))  # type: ignore[attr-defined]


class Finder:
    def __init__(self, project: Project, ignore: Collection[str] = ()) -> None:
        self.project = project
        self.ignore = ignore
        self._words = project.with_aliases([*ACCESSORS, *_PRIVATE, *_MODULE_NAMES, SHIM, RESOLVE])
        self._found: dict[Module, list[Read]] = {}

    def may_read(self, module: Module) -> bool:
        """A text search that spares parsing most files. It errs only towards True."""
        return not (
            module.words.isdisjoint(self._words)
            or module.path.parts[-3:] == ("megatron", "core", "parallel_state.py")
        )

    def reads(self, module: Module) -> list[Read]:
        if module not in self._found:
            searched = self.may_read(module) and self.project.parses(module)
            found = self._search(module) if searched else ()
            self._found[module] = sorted(found, key=lambda read: read.place)
        return self._found[module]

    def reported(self, module: Module) -> list[Read]:
        """The reads that neither the settings nor a comment silence."""
        wanted = (read for read in self.reads(module) if read.rule.value not in self.ignore)
        return [read for read in wanted if not _ignored(read)]

    def _search(self, module: Module) -> Iterator[Read]:
        words = {word.decode() for word in module.words & self._words}
        for node in module.walk(module.tree, module.lines_with(self._words)):
            if isinstance(node, ast.Name | ast.Attribute):
                of_state = isinstance(node, ast.Attribute) and last_name(node.value) in words
                if (last_name(node) in words or of_state) and (read := self._named(module, node)):
                    yield read
            elif isinstance(node, ast.Call) and (read := self._dynamic(module, node)):
                yield read

    def _named(self, module: Module, node: ast.Name | ast.Attribute) -> Read | None:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            return None
        parent = module.parent(node)
        call = parent if isinstance(parent, ast.Call) and parent.func is node else None
        value = self.project.resolve(module, node)
        if value is None and isinstance(node, ast.Attribute) and node.attr == SHIM:
            # Called on an instance, or on a class that a factory returned.
            value = None if dotted(node.value) == "self" else External(f"{COLLECTION}.{SHIM}", True)
        if not isinstance(value, External):
            return None
        if called_name(parent) == "signature":  # A probe of the release, not of the grid.
            return None
        if value.name == STATE:
            handed = _is_handed_over(module, node)
            return _read(module, node, None, "parallel_state", Rule.INDIRECT) if handed else None
        if value.name == f"{COLLECTION}.{SHIM}":
            return _read(module, node, call, SHIM, Rule.SHIM, indirect=value.indirect)
        if value.name.endswith(f".{RESOLVE}") and value.name.startswith(("pgcollection", "mega")):
            return _read(module, node, call, RESOLVE, Rule.FALLBACK) if call else None
        return _of_member(module, node, call, value)

    def _dynamic(self, module: Module, call: ast.Call) -> Read | None:
        if not _is_getattr(call) or self.project.external_name(module, call.args[0]) != STATE:
            return None
        name = string(call.args[1])
        if name is None:
            return _read(module, call, None, dotted(call.func), Rule.INDIRECT)
        return _of_member(module, call, None, External(f"{STATE}.{name}"))


def _is_getattr(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Call)
        and dotted(node.func) in ("getattr", "setattr")
        and len(node.args) > 1
    )


def _is_handed_over(module: Module, node: ast.expr) -> bool:
    parent = module.parent(node)
    if isinstance(parent, ast.Attribute):
        return parent.attr == "__dict__"
    call = module.parent(parent) if isinstance(parent, ast.keyword) else parent
    return isinstance(call, ast.Call) and not _INSPECTORS.fullmatch(called_name(call))


def _of_member(
    module: Module, node: ast.expr, call: ast.Call | None, value: External
) -> Read | None:
    name = value.member
    if name in _PRIVATE or re.fullmatch(r"_[A-Z_]*(GROUP|RANK|SIZE)[A-Z_]*", name):
        return _read(module, node, None, name, Rule.PRIVATE, _PRIVATE.get(name))
    # An unknown getter belongs to an older release, a later one or a fork.
    unknown = name not in PUBLIC_NAMES and name.startswith(("get_", "is_"))
    if name not in ACCESSORS and not unknown:
        return None
    accessor = ACCESSORS.get(name)
    field = accessor.field_for(_literal_flags(name, call)) if accessor else None
    if field not in accessors.FIELDS:
        field = None
    if call is None:
        rule = Rule.INDIRECT
    elif accessor is None or field is None:
        rule = Rule.NO_FIELD
    elif name in accessors.STAGE_PREDICATES:
        rule = Rule.STAGE
    else:
        rule = Rule.GROUP if accessor.reads in (Reads.GROUP, Reads.OTHER) else Rule.COORDINATE
    return _read(module, node, call, name, rule, field, indirect=value.indirect)


def _read(
    module: Module,
    node: ast.expr,
    call: ast.Call | None,
    accessor: str,
    rule: Rule,
    field: str | None = None,
    *,
    indirect: bool = False,
) -> Read:
    scope = module.scope_of(node)
    missing = guards.missing_groups(
        scope, call or node, gives_group=rule in (Rule.GROUP, Rule.SHIM)
    )
    return Read(scope, node, call, accessor, rule, field, missing, indirect)


def named_arguments(accessor: str, call: ast.Call) -> dict[str, ast.expr] | None:
    """A call's arguments by name, or None unless all mean the same on every release."""
    names = accessors.positional_parameters(accessor)
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    if starred or len(call.args) > len(names) or not all(item.arg for item in call.keywords):
        return None
    named = {item.arg: item.value for item in call.keywords if item.arg}
    return dict(zip(names, call.args, strict=False)) | named


def _literal_flags(accessor: str, call: ast.Call | None) -> dict[str, object]:
    arguments = (call and named_arguments(accessor, call)) or {}
    return {name: node.value for name, node in arguments.items() if isinstance(node, ast.Constant)}


def _ignored(read: Read) -> bool:
    """Whether a comment on a line of the call, or on the first of its statement, silences it."""
    module, node = read.module, read.call or read.node
    if not module.mentions("pgcollection"):
        return False
    for line in {module.statement(node).lineno, *range(node.lineno, last_line(node) + 1)}:
        code_free = re.sub(r"""("[^"]*"|'[^']*')|(#.*)""", r"\2", module.line(line))
        for match in _IGNORE.finditer(code_free):
            if match[1] is None or read.rule.value in re.split(r"[\s,]+", match[1].upper()):
                return True
    return False
