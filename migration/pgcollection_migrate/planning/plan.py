"""The plan for a whole project. Whatever relies on code that stays on the global grid stays too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path

from pgcollection_migrate import reasons
from pgcollection_migrate.analysis import autograd, lifecycle
from pgcollection_migrate.analysis.origins import ATTRIBUTE
from pgcollection_migrate.analysis.project import Value, methods
from pgcollection_migrate.analysis.signatures import optional_collection
from pgcollection_migrate.planning.function import Blocker, FunctionPlan, FunctionPlanner, Rewrite
from pgcollection_migrate.planning.sites import Sites
from pgcollection_migrate.reasons import Assumption, Reason
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax.scopes import Module, Scope


class ProjectPlan:
    """It is a function of the project's files alone, whichever of them were named."""

    def __init__(
        self, sites: Sites, assumed: frozenset[Assumption], unwritable: Container[Path] = ()
    ) -> None:
        self.sites, self.assumed = sites, assumed
        self.codebase = sites.codebase
        #: The functions that change.
        self.functions: dict[Scope, FunctionPlan] = {}
        self.left: dict[Violation, Reason] = {}
        #: The functions that gain the parameter, and each ``__init__`` that comes to store it.
        self.gaining: dict[Scope, None] = {}
        self.storing: dict[Scope, None] = {}
        #: For each file, those whose new signatures or attributes it relies on.
        self.relies_on: dict[Module, set[Module]] = defaultdict(set)

        planner = FunctionPlanner(sites, assumed)
        self._plans = {function: planner.plan(function) for function in sites.of}
        self._blocked = self._spread(self._own_blockers(unwritable))
        for function, plan in self._plans.items():
            if function not in self._blocked and plan.rewrites:
                self._accept(function, plan)
        for function, plan in self._plans.items():
            self._note_what_is_left(function, plan)
        for taker in self.gaining:  # A caller may pass it already, as after a partial revert.
            for caller in sites.callers(taker):
                if sites.call_rule.passes(caller):
                    self.relies_on[caller.scope.module].add(taker.module)

    @property
    def rewrites(self) -> list[Rewrite]:
        return [rewrite for plan in self.functions.values() for rewrite in plan.rewrites]

    def _own_blockers(self, unwritable: Container[Path]) -> dict[Scope, Blocker]:
        found = {}
        for module, call, reason in lifecycle.ties_to_global_grid(self.codebase.project):
            found[module.scope_of(call).outermost] = Blocker(reason, module, call.lineno)
        for function, plan in self._plans.items():
            if plan.rewrites and function.module.path in unwritable:
                found[function] = Blocker(reasons.NOT_REWRITTEN, function.module, 1)
            elif plan.blocker:
                found.setdefault(function, plan.blocker)
        for init in self.sites.storing:
            if init.module.path in unwritable:
                found[init] = Blocker(reasons.NOT_REWRITTEN, init.module, 1)
        return {scope: blocker for scope, blocker in found.items() if scope.is_function}

    def _spread(self, own: dict[Scope, Blocker]) -> dict[Scope, Blocker]:
        """Of several causes, a function is told one that no assumption lifts, and the nearest."""
        blocked: dict[Scope, Blocker] = {}
        for is_liftable in (False, True):
            pending = [
                pair for pair in own.items() if bool(pair[1].reason.assumption) == is_liftable
            ]
            for scope, blocker in pending:  # The list grows.
                if scope not in blocked:
                    blocked[scope] = blocker
                    pending += [(dependent, blocker) for dependent in self._dependents(scope)]
        return blocked

    def _dependents(self, scope: Scope) -> Iterator[Scope]:
        """What would mix two grids if it followed a collection, and this did not."""
        hierarchy = self.codebase.hierarchy
        if scope.is_function:
            yield from (caller.scope.outermost for caller in self.sites.callers(scope))
            if scope.cls and (scope.receiver or autograd.is_autograd_method(hierarchy, scope)):
                yield scope.cls
        elif scope.is_class:
            yield from hierarchy.subclasses(scope)
            yield from filter(self._promises_for_its_object, methods(scope))
            for module, call in self.codebase.project.calls_of(scope.name):
                maker = module.scope_of(call)
                is_bound = lifecycle.is_under_binding(maker, call)
                if self.codebase.project.resolve(module, call.func) is scope and not is_bound:
                    yield maker.outermost

    def _promises_for_its_object(self, method: Scope) -> bool:
        """Whether it takes the collection for the whole object, or uses the one so taken."""
        if method.name == "__init__" or autograd.is_autograd_method(
            self.codebase.hierarchy, method
        ):
            return True
        rewrites = self._plans[method].rewrites if method in self._plans else []
        return any(item.origin and item.origin.text.endswith(f".{ATTRIBUTE}") for item in rewrites)

    def _accept(self, function: Scope, plan: FunctionPlan) -> None:
        self.functions[function] = plan
        for rewrite in plan.rewrites:
            origin, invocation = rewrite.origin, rewrite.violation.invocation
            needed: list[Value] = [invocation.callee, *invocation.rivals()] if invocation else []
            if origin and origin.holder:
                needed.append(origin.holder)
                if origin.needs_parameter:
                    self.gaining[origin.holder] = None
                if origin.needs_store:
                    self.storing[origin.holder] = None
            for scope in needed:
                if isinstance(scope, Scope):
                    self.relies_on[function.module].add(scope.module)

    def _note_what_is_left(self, function: Scope, plan: FunctionPlan) -> None:
        left = dict(plan.left)
        if blocker := self._blocked.get(function):
            for rewrite in plan.rewrites:
                left[rewrite.violation] = blocker.reason_for(function)
        for site, reason in left.items():
            callee = site.invocation.callee if site.invocation else None
            if self.sites.is_reported(site) or callee in self.gaining or self._is_migrated(callee):
                self.left[site] = reason

    def _is_migrated(self, callee: Value) -> bool:
        is_free = callee in self.sites.takers and callee not in self._blocked
        return is_free and bool(optional_collection(callee))
