"""Inheritance among the classes of a project."""

from __future__ import annotations

import ast

from pgcollection_migrate.analysis.project import External, Project, Value, attribute_bindings
from pgcollection_migrate.syntax.scopes import NameBinding, Scope

#: Outside bases that take no arguments and define nothing that concerns a collection.
_PLAIN_BASES = frozenset({"object", "ABC", "Generic", "Module"})


class Hierarchy:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._lineages: dict[Scope, list[Scope | External]] = {}
        self._subclasses: dict[Scope, list[Scope]] = {}

    def lineage(self, cls: Scope) -> list[Scope | External]:
        """The class and its bases, in the order in which attributes are looked up."""
        if cls not in self._lineages:
            self._lineages[cls] = [cls]  # stands in while a cycle is being followed
            chain: list[Scope | External] = [cls]
            for base in self.project.bases(cls):
                if isinstance(base, Scope) and base.is_class:
                    chain += self.lineage(base)
                else:
                    chain.append(base if isinstance(base, External) else External("?"))
            # A shared base comes after all that derive from it.
            self._lineages[cls] = list(dict.fromkeys(reversed(chain)))[::-1]
        return self._lineages[cls]

    def ancestors(self, cls: Scope) -> list[Scope]:
        """The class and its bases within the project."""
        return [base for base in self.lineage(cls) if isinstance(base, Scope)]

    def outside_bases(self, cls: Scope) -> list[str]:
        return [base.name for base in self.lineage(cls) if _is_opaque(base)]

    def descendants(self, cls: Scope) -> list[Scope]:
        found = [cls]
        for parent in found:
            found += [child for child in self.subclasses(parent) if child not in found]
        return found[1:]

    def family(self, cls: Scope) -> list[Scope]:
        """Every class whose methods may run on an instance of this one."""
        below = [cls, *self.descendants(cls)]
        return list(dict.fromkeys(base for member in below for base in self.ancestors(member)))

    def attribute(self, cls: Scope, name: str) -> list[NameBinding]:
        return [item for base in self.ancestors(cls) for item in attribute_bindings(base, name)]

    def method(self, cls: Scope, name: str, *, after: Scope | None = None) -> Scope | None:
        """The method that an instance finds, unless an outside base may supply it first."""
        lineage = self.lineage(cls)
        for base in lineage[lineage.index(after) + 1 if after else 0 :]:
            if _is_opaque(base):
                return None
            if isinstance(base, Scope) and name in base.bindings:
                return own_method(base, name)
            if isinstance(base, Scope) and name == "__init__" and is_record(base):
                return None
        return None

    def provider(self, cls: Scope, name: str, *, after: Scope | None = None) -> Value:
        """The method that an instance finds, or else the outside base that may supply it."""
        lineage = self.lineage(cls)[self.lineage(cls).index(after) + 1 if after else 0 :]
        return self.method(cls, name, after=after) or next(filter(_is_opaque, lineage), None)

    def subclasses(self, cls: Scope) -> list[Scope]:
        if cls not in self._subclasses:
            named = self.derived_from(cls.name)
            self._subclasses[cls] = [item for item in named if cls in self.project.bases(item)]
        return self._subclasses[cls]

    def derived_from(self, name: str) -> list[Scope]:
        """The classes with a base that is spelt so."""
        found = []
        for module, node in self.project.references(name):
            owner = module.parent(node)
            if isinstance(owner, ast.Subscript):  # a generic base
                owner = module.parent(owner)
            if isinstance(owner, ast.ClassDef):
                found.append(module.scope(owner))
        return found


def own_method(cls: Scope, name: str) -> Scope | None:
    bindings = cls.bindings.get(name, [])
    if len(bindings) == 1 and isinstance(bindings[0].node, ast.FunctionDef | ast.AsyncFunctionDef):
        return cls.module.scope(bindings[0].node)
    return None


def is_record(cls: Scope) -> bool:
    """Whether a decorator writes its ``__init__``."""
    return bool(cls.decorators & {"dataclass", "define", "frozen", "mutable", "attrs", "s"})


def _is_opaque(base: Scope | External) -> bool:
    return isinstance(base, External) and (
        base.name.rpartition(".")[2] not in _PLAIN_BASES or base.name.startswith("megatron")
    )
