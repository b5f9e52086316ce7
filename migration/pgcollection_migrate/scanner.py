"""Load the rules, and run them over a project."""

import ast
import functools
import importlib
import pkgutil
from collections.abc import Iterator

from pgcollection_migrate import rules
from pgcollection_migrate.analysis.project import COLLECTION, SHIM, STATE, External, Project
from pgcollection_migrate.errors import UsageError
from pgcollection_migrate.rules.base import Codebase, MigrationRule, Reference, Violation
from pgcollection_migrate.syntax import tree


@functools.cache
def all_rules() -> list[type[MigrationRule]]:
    """In the order of their codes."""
    for module in pkgutil.iter_modules(rules.__path__):
        importlib.import_module(f"{rules.__name__}.{module.name}")
    classes = [MigrationRule]
    for rule in classes:  # The list grows.
        classes += rule.__subclasses__()
    return sorted((rule for rule in {*classes} if "code" in vars(rule)), key=lambda rule: rule.code)


def find_rule(code: str) -> type[MigrationRule]:
    for rule in all_rules():
        if code.upper() == rule.code or code == rule.name:
            return rule
    codes = ", ".join(rule.code for rule in all_rules())
    raise UsageError(f"{code!r} is not a code; they are {codes}")


def scan(codebase: Codebase) -> list[Violation]:
    """The whole project's violations in the order of their places, but for the silenced."""
    words: set[str] = set()
    for kind in all_rules():
        words.update(kind.words)
    references: list[Reference] = []
    for word in sorted(words):
        for node in codebase.project.references(word):
            references += _references(codebase.project, node)
    found: dict[ast.expr, Violation] = {}
    for kind in all_rules():  # A later code takes an earlier one's place.
        rule = kind(codebase)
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
                    yield Reference(call, None, f"{STATE}.{tree.string(key) or '?'}")
    for name in names:
        is_probe = tree.called_name(tree.parent(name)) == "signature"  # It asks of the release.
        if is_probe or (isinstance(name, ast.Name) and not tree.is_load(name)):
            continue
        value = project.resolve(name)
        is_shim = isinstance(name, ast.Attribute) and name.attr == SHIM
        if value is None and is_shim and tree.dotted(name) != f"self.{SHIM}":
            value = External(f"{COLLECTION}.{SHIM}", indirect=True)
        if isinstance(value, External):
            yield Reference(name, tree.call_of(name), value.name, value.indirect)
