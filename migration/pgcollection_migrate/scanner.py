"""Run the rules over a project."""

import ast
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator
from functools import cached_property

from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.analysis.project import COLLECTION, SHIM, STATE, External, Project
from pgcollection_migrate.releases import Releases
from pgcollection_migrate.rules import all_rules
from pgcollection_migrate.rules.base import Reference, Violation
from pgcollection_migrate.syntax import nodes, tree

_IGNORE = re.compile(r"#\s*pgcollection:\s*ignore(?:\[([^\]]*)\])?(?![\w\[])")


class Scanner:
    def __init__(self, project: Project, releases: Releases, ignore: Collection[str] = ()) -> None:
        self.codebase = Codebase(project, releases)
        self.ignore = ignore
        self.rules = [rule(self.codebase) for rule in all_rules()]

    @cached_property
    def violations(self) -> list[Violation]:
        """The whole project's, in the order of their places, without those that are silenced."""
        references = list(self._references())
        found: dict[ast.expr, Violation] = {}
        for rule in self.rules:  # A later code takes an earlier one's place.
            matches = filter(None, map(rule.check, references))
            for item in [*matches, *rule.search([*found.values()])]:
                field = item.field and self.codebase.releases.plainest(item.field)
                found[item.node] = dataclasses.replace(item, field=field)
        reported = [item for item in found.values() if not self.is_silenced(item)]
        return sorted(reported, key=lambda item: (item.module.path, item.place))

    def is_silenced(self, violation: Violation) -> bool:
        """By the settings, or a comment on a line of the call or on the first of its statement."""
        module, node, code = violation.module, violation.node, violation.rule.code
        if code in self.ignore or ".".join(module.import_path.parts[-3:]) == STATE:
            return True
        if b"pgcollection:" not in module.data:
            return False
        for line in {tree.statement(node).lineno, *range(node.lineno, tree.last_line(node) + 1)}:
            for match in _IGNORE.finditer(module.comments.get(line, "")):
                if match[1] is None or code in re.split(r"[\s,]+", match[1].upper()):
                    return True
        return False

    def _references(self) -> Iterator[Reference]:
        project = self.codebase.project
        words = sorted({word for rule in self.rules for word in rule.words})
        for node in itertools.chain(*map(project.references, words)):
            yield from self._named(node)
            if project.external(node).name != STATE:
                continue
            match tree.parent(node):  # Whatever is asked of it, also under a name of no release.
                case ast.Attribute() as attribute:
                    yield from self._named(attribute)
                case ast.Call(ast.Name("getattr" | "setattr"), [owner, name, *_]) as call:
                    if owner is node:
                        yield Reference(call, None, f"{STATE}.{nodes.string(name) or '?'}")

    def _named(self, node: ast.expr) -> Iterator[Reference]:
        is_probe = nodes.called_name(tree.parent(node)) == "signature"  # It asks of the release.
        if is_probe or (isinstance(node, ast.Name) and not nodes.is_load(node)):
            return
        value = self.codebase.project.resolve(node)
        is_shim = isinstance(node, ast.Attribute) and node.attr == SHIM
        if value is None and is_shim and nodes.dotted(node) != f"self.{SHIM}":
            value = External(f"{COLLECTION}.{SHIM}", indirect=True)
        if isinstance(value, External):
            yield Reference(node, tree.call_of(node), value.name, value.indirect)
