"""The places through which each function reaches the global grid, its calls included."""

from __future__ import annotations

import ast
from collections import defaultdict

from pgcollection_migrate import reasons
from pgcollection_migrate.analysis import lifecycle
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.origins import CollectionOrigin
from pgcollection_migrate.analysis.project import PARAMETER
from pgcollection_migrate.analysis.signatures import optional_collection
from pgcollection_migrate.edits import Fix
from pgcollection_migrate.planning.differences import Differences
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules._project_calls import ProjectCallRule, falls_back
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.rules.omitted_collection import OmittedCollection
from pgcollection_migrate.rules.unproven_group import UnprovenGroup
from pgcollection_migrate.scanner import Scanner
from pgcollection_migrate.syntax.scopes import Scope

_OTHER_DEFAULT = Reason(
    "other-default",
    "the callee is not seen to take None for the global grid",
    "pass `pg_collection` if that is what the callee needs, or silence the call with a comment",
)
_OVERRIDE_LACKS_IT = Reason(
    "override-lacks-it",
    "another function that the call may reach does not take `pg_collection`",
    "add the argument to each of them, then pass it here",
)


class Sites:
    """Climbs from the violations through their callers, as if every function could be migrated."""

    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self.codebase = scanner.codebase
        self.differences = Differences(self.codebase)
        self.call_rule = OmittedCollection(self.codebase)
        #: By outermost function: its violations, and its calls that would have to pass it on.
        self.of: dict[Scope, dict[ast.expr, Violation]] = defaultdict(dict)
        #: The functions that need a collection. Others follow one only if they have it anyway.
        self.in_need: set[Scope] = set()
        #: The functions that take a collection in place of the global grid, or would.
        self.takers: dict[Scope, None] = {}
        #: Each ``__init__`` that would store it for the methods of its own class.
        self.storing: dict[Scope, None] = {}
        self._fixes: dict[Violation, Fix | Reason] = {}
        self._callers: dict[Scope, list[Invocation]] = {}
        self._reported = set(scanner.violations)

        for violation in scanner.violations:
            if not violation.rule.is_note:
                self.of[violation.scope.outermost][violation.node] = violation
        self._add_inherited_calls()
        pending = [
            item for item in self.codebase.signatures.takers if falls_back(self.codebase, item)
        ]
        for violation in filter(self._calls_for_collection, scanner.violations):
            pending += self._need(violation)
        for taker in pending:  # The list grows as the argument climbs.
            if taker not in self.takers:
                self.takers[taker] = None
                for site in self._add_calls(taker):
                    pending += self._need(site)
        for taker in self.codebase.signatures.takers:
            self._add_calls(taker)

    def fix(self, site: Violation) -> Fix | Reason:
        if site not in self._fixes:
            obstacle = self._obstacle(site.invocation) if is_project_call(site) else None
            self._fixes[site] = obstacle or site.rule.fix(site)
        return self._fixes[site]

    def callers(self, function: Scope) -> list[Invocation]:
        """Those whose grid it must follow: not the tests, nor those that say which they mean."""
        if function in self._callers:
            return self._callers[function]
        found = self._callers[function] = []
        for invocation in self.codebase.calls.callers(function):
            scope = invocation.scope
            if scope.module.holds_tests or lifecycle.is_under_binding(scope, invocation.node):
                continue
            if not self.scanner.is_silenced(self.call_rule.violation(invocation)):
                found.append(invocation)
        return found

    def is_reported(self, site: Violation) -> bool:
        return site in self._reported

    def is_forwarding(self, site: Violation) -> bool:
        """Whether it is a ``super().__init__(**kwargs)`` that lacks only the collection."""
        inherited = self.codebase.signatures.inherited_call(site.scope)
        return inherited is not None and inherited is site.invocation and site not in self._reported

    def _add_inherited_calls(self) -> None:
        """They need no change, until their ``__init__`` names the collection for its own use."""
        for name, invocation in self.codebase.calls.into_megatron:
            if invocation.scope in self.codebase.signatures.takers:
                site = Violation.of_call(UnprovenGroup(self.codebase), invocation, name)
                if self.is_forwarding(site):
                    self.of[site.scope].setdefault(site.node, site)

    def _calls_for_collection(self, violation: Violation) -> bool:
        if violation.rule.is_note or is_project_call(violation):
            return False
        if not violation.guarded:
            return not lifecycle.is_under_binding(violation.scope, violation.node)
        # A fallback for a single group is as good as a read, if some caller leaves that group out.
        return any(caller in self.callers(violation.scope.named) for caller in violation.triggers)

    def _need(self, site: Violation) -> list[Scope]:
        """Note that a site needs a collection. Give the function whose callers must pass it."""
        if self.is_forwarding(site):
            return [site.scope]  # Its callers can send the collection through its ``**kwargs``.
        if is_project_call(site) and self._stops_at(site):
            return []
        origin = self.codebase.origins.at(site.scope, site.reference.node)
        self.in_need.add(site.scope.outermost)
        if not isinstance(origin, CollectionOrigin) or not origin.holder or origin.is_borrowed:
            return []
        if origin.needs_store:
            self.storing[origin.holder] = None
            self.in_need.add(origin.holder)
            self.of.setdefault(origin.holder, {})
        return [origin.holder]

    def _add_calls(self, taker: Scope) -> list[Violation]:
        sites = []
        for invocation in self.callers(taker):
            if not self.call_rule.passes(invocation):
                site = self.call_rule.violation(invocation)
                sites.append(self.of[site.scope.outermost].setdefault(site.node, site))
        return sites

    def _stops_at(self, site: Violation) -> bool:
        """Code that also serves other back ends gains no argument just to pass it on."""
        origins = self.codebase.origins
        if origins.existing(site.scope, site.reference.node):
            return False
        others = self.of[site.scope.outermost].values()
        return all(map(is_project_call, others)) and origins.back_ends.is_shared(site.scope)

    def _obstacle(self, invocation: Invocation | None) -> Reason | None:
        assert invocation
        callee = invocation.callee
        if callee not in self.takers:
            return _OTHER_DEFAULT
        if self._stops_at(self.call_rule.violation(invocation)):
            return reasons.SHARED_CODE
        for rival in invocation.rivals():
            names = {optional_collection(item) or PARAMETER for item in (rival, callee)}
            if rival not in self.takers or len(names) > 1:
                return _OVERRIDE_LACKS_IT
        return None


def is_project_call(site: Violation) -> bool:
    return isinstance(site.rule, ProjectCallRule)
