"""The classes of a project: their inheritance, their special kinds, and whose an object is."""

import ast

from pgcollection_migrate.analysis.project import External, Project, Value, as_external
from pgcollection_migrate.search import each_once, memoized
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.scopes import Binding, Scope, opened_by, scope_of
from pgcollection_migrate.syntax.tree import called_name, constant, is_none, words_in

#: Outside bases that take no arguments and define nothing that concerns a collection.
_PLAIN_BASES = ("object", "ABC", "Generic", "Module")
#: Further methods of an autograd function whose arguments or results mirror its inputs.
_AUTOGRAD_HOOKS = frozenset({"setup_context", "jvp", "vjp", "vmap", "symbolic", "apply"})


class Hierarchy:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._lineages: dict[Scope, list[Scope | External]] = {}

    def lineage(self, cls: Scope) -> list[Scope | External]:
        """The class and its bases but the plain ones, in the order of an attribute's lookup."""
        if cls not in self._lineages:
            self._lineages[cls] = [cls]  # stands in while a cycle is being followed
            chain: list[Scope | External] = [cls]
            for base in self.project.bases(cls):
                name = as_external(base).name
                if isinstance(base, Scope) and base.is_class:
                    chain += self.lineage(base)
                elif name.startswith("megatron") or name.rpartition(".")[2] not in _PLAIN_BASES:
                    chain.append(External(name))
            # A shared base comes after all that derive from it.
            self._lineages[cls] = list(dict.fromkeys(reversed(chain)))[::-1]
        return self._lineages[cls]

    def ancestors(self, cls: Scope) -> list[Scope]:
        """The class and its bases within the project."""
        return [base for base in self.lineage(cls) if isinstance(base, Scope)]

    def outside_bases(self, cls: Scope) -> list[str]:
        return [base.name for base in self.lineage(cls) if isinstance(base, External)]

    def derived_from(self, name: str) -> list[Scope]:
        """The classes with a base that is spelt so."""
        found = []
        for node in self.project.references(name):
            owner = tree.parent(node)
            if isinstance(owner, ast.Subscript):  # a generic base
                owner = tree.parent(owner)
            if isinstance(owner, ast.ClassDef):
                found.append(opened_by(owner))
        return found

    @memoized
    def subclasses(self, cls: Scope) -> list[Scope]:
        return [item for item in self.derived_from(cls.name) if cls in self.project.bases(item)]

    @memoized
    def descendants(self, cls: Scope) -> list[Scope]:
        """The class and all that derive from it."""
        found = [cls]
        for member in each_once(found):
            found += self.subclasses(member)
        return list(each_once(found))

    def family(self, cls: Scope) -> list[Scope]:
        """Every class whose methods may run on an instance of this one."""
        found = list(self.descendants(cls))
        for member in self.descendants(cls):
            found += self.ancestors(member)
        return list(each_once(found))

    def attribute(self, cls: Scope, name: str) -> list[Binding]:
        return [binding for base in self.ancestors(cls) for binding in base.attribute(name)]

    def defines(self, cls: Scope, name: str) -> bool:
        """Whether some class of the family does."""
        return any(name in member.bindings for member in self.family(cls))

    def provider(self, cls: Scope, name: str, after: Scope | None = None) -> Value:
        """The method that an instance finds, or the outside base that may supply it first."""
        lineage = self.lineage(cls)
        for base in lineage[lineage.index(after) + 1 :] if after else lineage:
            if isinstance(base, External):
                return base
            if name in base.bindings or (name == "__init__" and is_record(base)):
                return base.method(name)
        return None

    def is_autograd_method(self, function: Scope) -> bool:
        if function.cls is None or function.name not in ("forward", "backward", *_AUTOGRAD_HOOKS):
            return False
        return any(base.endswith("Function") for base in self.outside_bases(function.cls))

    def class_of(self, start: ast.AST) -> Scope | None:
        """The project's class that an object is made from, or annotated with."""
        sources = [start]
        for source in each_once(sources):  # Follow the one thing that gives each its value.
            bindings = []
            match source:
                case ast.List(elts=[inner, *_]) | ast.Tuple(elts=[inner, *_]):
                    sources.append(inner)  # A list stands for its members.
                case ast.ListComp(elt=inner) | ast.Subscript(value=inner):
                    sources.append(inner)
                case ast.Name():
                    bindings = scope_of(source).lookup(source.id, source)
                case ast.Attribute(value=ast.Name(id="self")):
                    if cls := scope_of(source).outermost.cls:
                        bindings = self.attribute(cls, source.attr)
            if len(bindings) == 1:
                bound = bindings[0].node
                sources.append(bindings[0].value or getattr(tree.parent(bound), "iter", bound))
        candidates = []
        if isinstance(source, ast.Call):
            candidates = [self.project.resolve(source.func)]
        elif isinstance(source, ast.arg):
            for word in words_in(source.annotation):
                candidates.append(self.project.named(scope_of(source), word))
        classes = [item for item in candidates if isinstance(item, Scope) and item.is_class]
        return classes[0] if len(classes) == 1 else None


def is_record(cls: Scope) -> bool:
    """Whether a decorator writes its ``__init__``."""
    return bool(cls.decorators & {"dataclass", "define", "frozen", "mutable", "attrs", "s"})


def can_gain_input(cls: Scope) -> bool:
    """The inputs of an autograd function are positional, and each needs a gradient."""
    forward, backward = cls.method("forward"), cls.method("backward")
    if not (forward and backward and forward.positional) or _AUTOGRAD_HOOKS & {*cls.bindings}:
        return False
    if len(forward.parameters) > len(forward.positional):
        return False
    for use in cls.spelt("needs_input_grad"):  # That tuple would grow.
        if constant(getattr(tree.parent(use), "slice", None)) is None:
            return False
    return all(gradient_count(statement.value, forward) for statement in backward.own(ast.Return))


def gradient_count(returned: ast.expr | None, forward: Scope) -> int:
    """How many gradients ``backward`` returns here, or 0 where that cannot be seen."""
    match returned:
        case ast.Tuple(elts=items):
            return 0 if any(isinstance(item, ast.Starred) for item in items) else len(items)
        case None | ast.BinOp(left=ast.Tuple()) | ast.BinOp(right=ast.Tuple()):
            return 0
    if called_name(returned) in ("tuple", "backward", "grad"):
        return 0
    return int(is_none(returned) or len(forward.positional) == 2)  # ``ctx`` and one input
