"""The plan for a whole project. Whatever relies on code that stays on the global grid stays too."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pgcollection.accessors import INITIALIZATION_TESTS
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.fallbacks import is_under_binding, missing_groups
from pgcollection_migrate.analysis.project import ATTRIBUTE, PARAMETER
from pgcollection_migrate.analysis.signatures import given_kwargs, optional_collection
from pgcollection_migrate.errors import shown
from pgcollection_migrate.planning.function import FunctionPlan, Rewrite
from pgcollection_migrate.planning.sites import Sites
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.search import each_once
from pgcollection_migrate.syntax.scopes import Scope, scope_of


class ProjectPlan:
    """It is a function of the project's files alone, whichever of them were named."""

    def __init__(self, sites: Sites, assumed: frozenset[str]) -> None:
        self.sites, self.assumed, self.codebase = sites, assumed, sites.codebase
        #: The functions that change.
        self.functions: dict[Scope, FunctionPlan] = {}
        self.rewrites: list[Rewrite] = []
        self.left: dict[Violation, Reason] = {}
        #: The functions that gain the parameter, and each ``__init__`` that comes to store it.
        self.gaining: set[Scope] = set()
        self.storing: set[Scope] = set()
        #: For each file, those whose new signatures or attributes it relies on.
        self.relies_on: dict[Path, set[Path]] = defaultdict(set)

        self._plans = {function: FunctionPlan(function, sites, assumed) for function in sites.of}
        self._blocked = self._spread()
        for function, plan in self._plans.items():
            if plan.rewrites and function not in self._blocked:
                self._accept(plan)
        self.storing = set(filter(self._must_store, {*self.storing, *self.functions}))
        for plan in self._plans.values():
            self._note_what_is_left(plan)
        for taker in self.gaining:  # A caller may pass it already, as after a partial revert.
            for caller in filter(sites.call_rule.passes, sites.callers(taker)):
                self.relies_on[caller.scope.module.path].add(taker.module.path)

    def _spread(self) -> dict[Scope, Reason]:
        """Why each scope stays on the global grid: the nearest cause, a lasting one if any."""
        project = self.codebase.project
        blockers: list[tuple[Reason, ast.expr]] = []
        for call in project.calls_of("initialize_model_parallel", "destroy_model_parallel"):
            blockers.append((reasons.SETS_UP_GRID, call))
        for call in project.calls_of(*sorted(INITIALIZATION_TESTS)):
            is_megatrons = project.external(call.func).member
            if is_megatrons and not missing_groups(call) and not is_under_binding(call):
                blockers.append((reasons.USED_AS_TEST, call))
        for plan in self._plans.values():
            blockers += plan.blockers()

        causes = []
        for reason, node in blockers:
            function = scope_of(node).outermost
            if function.is_function:
                told = reasons.other_read(reason, f"{shown(function.module.path)}:{node.lineno}")
                causes.append((function, told))
        blocked: dict[Scope, Reason] = {}
        for is_liftable in (False, True):
            pending = [pair for pair in causes if bool(pair[1].assumption) == is_liftable]
            for scope, reason in pending:  # The list grows.
                if scope not in blocked:
                    blocked[scope] = reason
                    pending += [(dependent, reason) for dependent in self._dependents(scope)]
        return blocked

    def _dependents(self, scope: Scope) -> Iterator[Scope]:
        """What would mix two grids if it followed a collection, and this did not."""
        hierarchy, project = self.codebase.hierarchy, self.codebase.project
        if scope.is_function:
            for caller in self.sites.callers(scope):
                yield caller.scope.outermost
            if scope.cls and (scope.receiver or hierarchy.is_autograd_method(scope)):
                yield scope.cls
        if not scope.is_class:
            return
        yield from hierarchy.subclasses(scope)
        for method in scope.methods:  # Those that take the object's collection, or use it.
            rewrites = self._plans[method].rewrites if method in self._plans else []
            uses_it = any(item.origin.text.endswith(f".{ATTRIBUTE}") for item in rewrites)
            if uses_it or method.name == "__init__" or hierarchy.is_autograd_method(method):
                yield method
        # No base may gain the parameter where this class would come to accept it too.
        inits = [hierarchy.provider(scope, "__init__")]
        for init in each_once(inits):
            if isinstance(init, Scope) and not optional_collection(init):
                if init in self.sites.takers and not project.serves_tests(scope.module):
                    yield init
                for call in given_kwargs(init):
                    inits += self.codebase.calls.callees(call)
        for call in project.calls_of(scope.name):
            if project.resolve(call.func) is scope and not is_under_binding(call):
                yield scope_of(call).outermost

    def _accept(self, plan: FunctionPlan) -> None:
        self.functions[plan.function] = plan
        self.rewrites += plan.rewrites
        for rewrite in plan.rewrites:
            holder, call = rewrite.origin.holder, rewrite.site.invocation
            if holder and rewrite.origin.needs_parameter:
                self.gaining.add(holder)
            if holder and rewrite.origin.needs_store:
                self.storing.add(holder)
            for needed in [holder, call.callee, *call.rivals()] if call else [holder]:
                if isinstance(needed, Scope):
                    self.relies_on[plan.function.module.path].add(needed.module.path)

    def _must_store(self, init: Scope) -> bool:
        """Where a base's ``__init__`` stores it, only for the methods that run before that."""
        origins = self.codebase.origins
        if not init.cls or init.name != "__init__":
            return False
        if not any(origins.runs_init(init.cls, other) for other in self.storing - {init}):
            return init in self.storing
        has_one = init in self.gaining or PARAMETER in init.parameters
        return has_one and origins.calls_back_before(init, init.calls_of("__init__")[-1])

    def _note_what_is_left(self, plan: FunctionPlan) -> None:
        """A call that is no finding is only worth a remark once its callee takes a collection."""
        left = dict(plan.left)
        if blocker := self._blocked.get(plan.function):
            left |= {rewrite.site: blocker for rewrite in plan.rewrites}
        for site, reason in left.items():
            callee = site.invocation.callee if site.invocation else None
            is_free = callee in self.sites.takers and callee not in self._blocked
            takes_one = callee in self.gaining or (is_free and optional_collection(callee))
            if takes_one or site in self.sites.reported:
                self.left[site] = reason
