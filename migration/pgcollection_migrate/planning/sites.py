"""The places through which each function reaches the global grid, its calls included."""

import ast
from collections import defaultdict

from pgcollection_migrate import reasons
from pgcollection_migrate.analysis import back_ends, signatures
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.fallbacks import is_under_binding
from pgcollection_migrate.analysis.origins import Origin
from pgcollection_migrate.analysis.project import PARAMETER
from pgcollection_migrate.analysis.signatures import forwards_to_base, optional_collection
from pgcollection_migrate.edits import Fix
from pgcollection_migrate.rules import megatron_calls, project_calls
from pgcollection_migrate.rules.base import Codebase, Violation
from pgcollection_migrate.search import each_once, memoized
from pgcollection_migrate.syntax.scopes import Scope


class Sites:
    """Climbs from the violations through their callers, as if every function could be migrated."""

    def __init__(self, codebase: Codebase, violations: list[Violation]) -> None:
        self.codebase = codebase
        self.call_rule = project_calls.OmittedCollection(codebase)
        self.reported = set(violations)
        #: By outermost function: its violations, and its calls that would have to pass it on.
        self.of: dict[Scope, dict[ast.expr, Violation]] = defaultdict(dict)
        #: The functions that need a collection. Others follow one only if they have it anyway.
        self.in_need: set[Scope] = set()
        #: Each ``__init__`` that would store it for the methods of its own class.
        self.storing: set[Scope] = set()

        declared = signatures.takers(codebase.calls)
        for violation in violations:
            if not violation.rule.is_note:
                self._add(violation)
        for call in filter(forwards_to_base, codebase.calls.into_megatron):
            if call.scope in declared:
                self._add(megatron_calls.UnprovenGroup(codebase).at_call(call))
        takers = list(filter(self.call_rule.falls_back, declared))
        for violation in filter(self._calls_for_collection, violations):
            takers += self._need(violation)
        for taker in each_once(takers):
            for site in self._add_calls(taker):
                takers += self._need(site)
        #: The functions that take a collection in place of the global grid, or would.
        self.takers = set(takers)
        for taker in declared:
            self._add_calls(taker)

    @memoized
    def fix(self, site: Violation) -> Fix | reasons.Reason:
        if site.invocation and _is_project_call(site):
            callee = site.invocation.callee
            if callee not in self.takers:
                return reasons.OTHER_DEFAULT
            if self._stops_at(site):
                return reasons.SHARED_CODE
            for rival in site.invocation.rivals():
                names = {optional_collection(item) or PARAMETER for item in (rival, callee)}
                if rival not in self.takers or len(names) > 1:
                    return reasons.OTHER_CALLEES.unliftable
        return site.rule.fix(site)

    @memoized
    def callers(self, function: Scope) -> list[Invocation]:
        """Those whose grid it must follow."""
        calls = filter(project_calls.is_meant_to_follow, self.codebase.calls.callers(function))
        return [call for call in calls if not self.call_rule.at_call(call).is_silenced]

    def is_forwarding(self, site: Violation) -> bool:
        """A ``super().__init__(**kwargs)`` needs no change, until its own ``__init__`` does."""
        call = site.invocation
        return call is not None and site not in self.reported and forwards_to_base(call)

    def _add(self, site: Violation) -> Violation:
        return self.of[site.scope.outermost].setdefault(site.node, site)

    def _add_calls(self, taker: Scope) -> list[Violation]:
        omitting = [call for call in self.callers(taker) if not self.call_rule.passes(call)]
        return [self._add(self.call_rule.at_call(call)) for call in omitting]

    def _calls_for_collection(self, violation: Violation) -> bool:
        if _is_project_call(violation):
            return False
        if not violation.guarded:
            return not is_under_binding(violation.node)
        # A fallback for a single group is as good as a read, if some caller leaves that group out.
        return any(caller in self.callers(violation.scope.named) for caller in violation.triggers)

    def _need(self, site: Violation) -> list[Scope]:
        """Note that a site needs a collection. Give the function whose callers must pass it."""
        if self.is_forwarding(site):
            return [site.scope]  # Its callers can send the collection through its ``**kwargs``.
        if _is_project_call(site) and self._stops_at(site):
            return []
        self.in_need.add(site.scope.outermost)
        origin = self.codebase.origins.at(site.reference.node)
        if not isinstance(origin, Origin) or not origin.holder or origin.is_borrowed:
            return []
        if origin.needs_store:
            self.storing.add(origin.holder)
            self.in_need.add(origin.holder)
        return [origin.holder]

    def _stops_at(self, site: Violation) -> bool:
        """Code that also serves other back ends gains no argument just to pass it on."""
        if self.codebase.origins.existing(site.reference.node):
            return False
        only_passes = all(map(_is_project_call, self.of[site.scope.outermost].values()))
        return only_passes and back_ends.is_shared(self.codebase.project, site.scope)


def _is_project_call(site: Violation) -> bool:
    return isinstance(site.rule, project_calls.ProjectCallRule)
