"""Run the rules over a project."""

import ast
from collections.abc import Iterator

from pgcollection_migrate.analysis.project import COLLECTION, SHIM, STATE, External, Project
from pgcollection_migrate.rules import all_rules
from pgcollection_migrate.rules.base import Codebase, Reference, Violation
from pgcollection_migrate.syntax import nodes, tree


def scan(codebase: Codebase) -> list[Violation]:
    """The whole project's violations in the order of their places, but for the silenced."""
    rules = [rule(codebase) for rule in all_rules()]
    references: list[Reference] = []
    for word in sorted({word for rule in rules for word in rule.words}):
        for node in codebase.project.references(word):
            references += _references(codebase.project, node)
    found: dict[ast.expr, Violation] = {}
    for rule in rules:  # A later code takes an earlier one's place.
        matches = filter(None, map(rule.check, references))
        for violation in [*matches, *rule.search([*found.values()])]:
            found[violation.node] = violation
    reported = [item for item in found.values() if not item.is_silenced]
    return sorted(reported, key=lambda item: (item.module.path, item.place))


def _references(project: Project, node: ast.expr) -> Iterator[Reference]:
    """The name, and if it is ``parallel_state``, what is asked of it: that may be of no release."""
    names = [node]
    if project.external(node).name == STATE:
        match tree.parent(node):
            case ast.Attribute() as attribute:
                names.append(attribute)
            case ast.Call(ast.Name("getattr" | "setattr"), [owner, key, *_]) as call:
                if owner is node:
                    yield Reference(call, None, f"{STATE}.{nodes.string(key) or '?'}")
    for name in names:
        is_probe = nodes.called_name(tree.parent(name)) == "signature"  # It asks of the release.
        if is_probe or (isinstance(name, ast.Name) and not nodes.is_load(name)):
            continue
        value = project.resolve(name)
        is_shim = isinstance(name, ast.Attribute) and name.attr == SHIM
        if value is None and is_shim and nodes.dotted(name) != f"self.{SHIM}":
            value = External(f"{COLLECTION}.{SHIM}", indirect=True)
        if isinstance(value, External):
            yield Reference(name, tree.call_of(name), value.name, value.indirect)
