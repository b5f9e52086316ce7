"""Whether a function can gain a keyword argument without any caller noticing."""

from __future__ import annotations

import ast
import re

from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.project import External, Value
from pgcollection_migrate.planning import lifecycle
from pgcollection_migrate.planning.reasons import Reason
from pgcollection_migrate.syntax.nodes import called_name, dotted, keyword, last_name, parameters
from pgcollection_migrate.syntax.scopes import Module, Scope

PARAMETER = "pg_collection"

_TRANSPARENT = re.compile(
    r"(static|class|abstract)method|override|final|wraps|deprecated|(async)?contextmanager"
    r"|dataclass|total_ordering|(no|enable)_grad|inference_mode|autocast|custom_[fb]wd|record_function"
)
# A collection is neither hashable nor a type that a compiler or a command line accepts.
_FIXING = re.compile(
    r"(cached_)?property|[gs]etter|deleter|(lru_)?cache|script(_method)?|jit(_fuser)?|custom_op"
    r"|overload|command|(field_|model_)?validator"
)


def collection_parameter(function: Scope) -> str | None:
    """The name under which a function already takes a collection."""
    every = parameters(function.function)
    typed = [
        item.arg
        for item in every
        if item.annotation
        and re.fullmatch(
            r"""["']?(Optional\[)?["']?ProcessGroupCollection["']?(]| \| None)?["']?""",
            function.module.text(item.annotation),
        )
    ]
    if any(item.arg == PARAMETER for item in every):
        return PARAMETER
    # One named for a role, such as ``teacher_groups``, need not be the grid that was read.
    return typed[0] if len(typed) == 1 and typed[0] in _NEUTRAL_NAMES else None


_NEUTRAL_NAMES = ("pg", "pgs", "groups", "process_groups", "collection", "model_comm_pgs")


class Signatures:
    def __init__(self, hierarchy: Hierarchy) -> None:
        self.hierarchy = hierarchy
        self.project = hierarchy.project

    def obstacle(self, function: Scope) -> Reason | None:
        """Why it cannot gain the parameter; of several reasons, one that nothing lifts."""
        name, cls = function.name, function.cls
        if function.decorators & {"fixture"} or (
            lifecycle.holds_tests(function.module) and name.lower().startswith(("test", "setup"))
        ):
            return Reason.TEST
        special = name.startswith("__") and name.endswith("__")
        if (special and name not in ("__init__", "__call__")) or _reads_own_variables(function):
            return Reason.FIXED_SIGNATURE
        if name == "__init__" and cls:
            lineage = self.hierarchy.ancestors(cls)
            if any("__new__" in base.bindings or _metaclass(base) for base in lineage):
                return Reason.FIXED_SIGNATURE
        if any(map(_FIXING.fullmatch, function.decorators)):
            return Reason.FIXED_SIGNATURE
        if function.parent and len(function.parent.bindings[name]) > 1:
            return Reason.FIXED_SIGNATURE  # It has a twin, and a caller may get either.
        module = function.module
        if any(_is_global(module, use) for use in module.uses(PARAMETER, function.node)):
            return Reason.NAME_TAKEN
        if self.is_obscured(function):
            return Reason.DECORATOR
        if any(self._is_unknown(callee) for callee in self._kwargs_receivers(function)):
            return Reason.FORWARDED_KWARGS
        return Reason.SETS_UP_GRID if lifecycle.sets_up_grid(function) else None

    def is_obscured(self, definition: Scope) -> bool:
        """Whether a decorator of this function or class may turn a keyword argument away."""
        decorators = definition.definition.decorator_list
        return not all(self._is_transparent(definition, item) for item in decorators)

    def takes_it_in_kwargs(self, function: Scope) -> bool:
        """Whether callers already have reason to send a collection through its ``**kwargs``."""
        kwargs = function.function.args.kwarg
        if kwargs and re.search(rf"""\b{kwargs.arg}(\.\w+\(|\[)["']{PARAMETER}""", function.text):
            return True
        return any(
            callee.name.startswith("megatron.core.")
            if isinstance(callee, External)
            else isinstance(callee, Scope) and bool(collection_parameter(callee))
            for callee in self._kwargs_receivers(function)
        )

    def _kwargs_receivers(self, function: Scope) -> list[Value]:
        """Whatever its ``**kwargs`` are forwarded to, at any depth."""
        receivers: list[Value] = []
        senders = [function]
        for sender in senders:
            kwargs = sender.function.args.kwarg
            for call in sender.calls if kwargs else ():
                if kwargs and dotted(keyword(call, None)) == kwargs.arg:
                    callee = self._callee(sender, call)
                    receivers.append(callee)
                    if isinstance(callee, Scope) and callee not in senders:
                        senders.append(callee)
        return receivers

    def _callee(self, function: Scope, call: ast.Call) -> Value:
        cls, name = function.cls, called_name(call)
        receiver = getattr(call.func, "value", None)
        if cls and (called_name(receiver) == "super" or dotted(receiver) == function.receiver):
            after = cls if called_name(receiver) == "super" else None
            return self._method(cls, name, after)
        callee = self.project.resolve(function.module, call.func)
        if isinstance(callee, Scope) and callee.is_class:
            return self._method(callee, "__init__", None)
        return External("builtins") if dotted(call.func) == "dict" else callee

    def _method(self, cls: Scope, name: str, after: Scope | None) -> Value:
        outside = self.hierarchy.outside_bases(cls) or ["builtins"]
        return self.hierarchy.method(cls, name, after=after) or External(outside[0])

    @staticmethod
    def _is_unknown(callee: Value) -> bool:
        """A callee that the function was given, as a wrapper's is, may well take a collection."""
        return not isinstance(callee, Scope | External)

    def _is_transparent(self, function: Scope, decorator: ast.expr) -> bool:
        """Whether it is known, or seen in its source, to pass keyword arguments on."""
        name = decorator.func if isinstance(decorator, ast.Call) else decorator
        definition = self.project.resolve(function.module, name)
        if not isinstance(definition, Scope):
            return bool(_TRANSPARENT.fullmatch(last_name(name)))
        wrappers = [
            definition.module.scope_of(call).named
            for call in definition.calls
            if isinstance(call.func, ast.Name) and _is_decorated_function(definition, call.func)
        ]
        if wrappers:
            return all(map(_forwards_kwargs, wrappers))
        return definition.is_function and _returns_its_argument(definition)


def _reads_own_variables(function: Scope) -> bool:
    return bool(re.search(r"\b(locals|vars)\(\)|\bsave_hyperparameters\(", function.text))


def _metaclass(cls: Scope) -> bool:
    keywords: list[ast.keyword] = getattr(cls.node, "keywords", [])
    return any(item.arg == "metaclass" and last_name(item.value) != "ABCMeta" for item in keywords)


def _is_global(module: Module, use: ast.Name) -> bool:
    bindings = module.scope_of(use).lookup(use.id, use)
    return not any(binding.scope.parent for binding in bindings)


def _is_decorated_function(decorator: Scope, name: ast.Name) -> bool:
    bindings = decorator.module.scope_of(name).lookup(name.id, name)
    return any(isinstance(binding.node, ast.arg) for binding in bindings)


def _forwards_kwargs(wrapper: Scope) -> bool:
    kwargs = wrapper.function.args.kwarg if wrapper.is_function else None
    return bool(kwargs and any(dotted(keyword(c, None)) == kwargs.arg for c in wrapper.calls))


def _returns_its_argument(decorator: Scope) -> bool:
    """As one does that only registers the function. A factory returns such a decorator."""
    returned = [item.value for item in decorator.statements if isinstance(item, ast.Return)]
    bindings = [item for value in returned for item in decorator.lookup(dotted(value))]
    return len(bindings) == len(returned) > 0 and all(
        isinstance(item.node, ast.arg)
        or (
            isinstance(item.node, ast.FunctionDef)
            and item.scope is decorator
            and _returns_its_argument(decorator.module.scope(item.node))
        )
        for item in bindings
    )
