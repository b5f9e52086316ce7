"""What becomes of the sites in one function, if nothing that it relies on is left."""

from __future__ import annotations

import ast
import dataclasses
from collections import defaultdict

from pgcollection.accessors import BACKPORTED_FIELDS
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis import lifecycle
from pgcollection_migrate.analysis.origins import CollectionOrigin
from pgcollection_migrate.analysis.project import PARAMETER, RESOLVE
from pgcollection_migrate.analysis.signatures import optional_collection
from pgcollection_migrate.edits import AddArgument, Fix
from pgcollection_migrate.planning import placement
from pgcollection_migrate.planning.differences import missing_fields
from pgcollection_migrate.planning.placement import HelperCall
from pgcollection_migrate.planning.sites import Sites
from pgcollection_migrate.reasons import Assumption, Reason
from pgcollection_migrate.report import printable, shown
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax.nodes import keyword, last_name
from pgcollection_migrate.syntax.scopes import Module, Scope

#: More conditionals than this would bury a function. It waits for the assumption instead.
MAX_KEPT = 2


@dataclasses.dataclass(eq=False)
class Rewrite:
    violation: Violation
    fix: Fix
    #: None where it needs no collection.
    origin: CollectionOrigin | None = None
    #: Why the old code must stay, in a conditional expression, for callers that pass nothing.
    keep: Reason | None = None
    #: The call of the helper whose result it uses. Without one, the origin is asked directly.
    helper: HelperCall | None = None

    @property
    def anchor(self) -> ast.expr | ast.stmt:
        """The first place that asks for a field."""
        return next(edit.node for edit in self.fix.edits if "$groups" in edit.text)


@dataclasses.dataclass(frozen=True)
class Blocker:
    """What keeps a function on the global grid, and where."""

    reason: Reason
    module: Module
    line: int
    #: The function of which it is said as a whole, and not of one site.
    function: Scope | None = None

    def reason_for(self, function: Scope) -> Reason:
        if function is self.function:
            return self.reason
        return reasons.other_read(self.reason, f"{printable(shown(self.module.path))}:{self.line}")


@dataclasses.dataclass
class FunctionPlan:
    rewrites: list[Rewrite] = dataclasses.field(default_factory=list)
    left: dict[Violation, Reason] = dataclasses.field(default_factory=dict)
    helpers: list[HelperCall] = dataclasses.field(default_factory=list)
    blocker: Blocker | None = None

    def leave(self, rewrite: Rewrite, reason: Reason) -> None:
        self.rewrites.remove(rewrite)
        self.left[rewrite.violation] = reason

    def serve(self, rewrites: list[Rewrite], call: HelperCall) -> None:
        for rewrite in rewrites:
            rewrite.helper = call
            call.fields += [field for field in rewrite.fix.fields if field not in call.fields]
        if call not in self.helpers:
            self.helpers.append(call)


class FunctionPlanner:
    def __init__(self, sites: Sites, assumed: frozenset[Assumption]) -> None:
        self.sites, self.assumed = sites, assumed
        self.codebase, self.differences = sites.codebase, sites.differences

    def plan(self, function: Scope) -> FunctionPlan:
        plan = FunctionPlan()
        sites = sorted(self.sites.of[function].values(), key=lambda site: site.place)
        is_concerned = function in self.sites.in_need or any(map(self._has_collection, sites))
        for site in sites:
            if not is_concerned and self.sites.is_forwarding(site):
                continue
            outcome = self._decide(site, self.sites.fix(site))
            if isinstance(outcome, Reason):
                plan.left[site] = outcome
            elif is_concerned:
                plan.rewrites.append(outcome)
            else:
                plan.left[site] = reasons.FALLBACK
        if function.is_function:
            self._place_helpers(function, plan)
            self._limit_conditionals(plan)
            plan.blocker = self._blocker(function, plan, is_concerned)
        return plan

    def _has_collection(self, site: Violation) -> bool:
        origin = self.codebase.origins.existing(site.scope, site.reference.node)
        return isinstance(origin, CollectionOrigin)

    def _objection(self, *candidates: Reason | None) -> Reason | None:
        """Of the reasons that no granted assumption lifts, the one that is hardest to get round."""
        standing = [item for item in candidates if item and item.assumption not in self.assumed]
        standing.sort(key=lambda item: (item.allows_conditional, bool(item.assumption)))
        return standing[0] if standing else None

    def _decide(self, site: Violation, fix: Fix | Reason) -> Rewrite | Reason:
        """What can be done about one site, whatever the others in its function need."""
        if isinstance(fix, Reason):
            return fix
        if _is_in_fragile_string(site):
            return reasons.F_STRING
        if not fix.uses_collection:
            return self._objection(*fix.hazards) or Rewrite(site, fix)
        origin = self.codebase.origins.at(site.scope, site.reference.node)
        if isinstance(origin, Reason):
            return origin
        if fix.given not in ("", origin.text):
            return reasons.FALLBACK
        if obstacle := self._holder_obstacle(origin):
            return obstacle
        hazards = [origin.doubt, *fix.hazards, *missing_fields(self.codebase, site, fix, origin)]
        if fix.fields or site.rule.is_read:
            hazards += self.differences.bypassed(site)
            if origin.is_optional:
                hazards += self.differences.without_grid(site)
        reason = self._objection(*hazards)
        if reason and not (reason.allows_conditional and origin.is_optional):
            return reason
        return Rewrite(site, fix, origin, reason)

    def _holder_obstacle(self, origin: CollectionOrigin) -> Reason | None:
        if origin.is_borrowed and origin.holder not in self.sites.storing:
            return reasons.INHERITS_INIT
        if origin.needs_parameter and origin.holder:
            uses = self.sites.callers(origin.holder)
            if not all(map(self.sites.call_rule.can_be_given_one, uses)):
                return reasons.HANDED_OVER
        return None

    def _place_helpers(self, function: Scope, plan: FunctionPlan) -> None:
        """Each scope calls the helper once. Where it cannot, a lone read keeps its accessor."""
        raising: list[ast.expr | ast.stmt] = list(function.calls_of(RESOLVE))
        raising += [
            item.anchor for item in plan.rewrites if item.fix.needs_grid and item.fix.fields
        ]
        groups: dict[tuple[Scope, str], list[Rewrite]] = defaultdict(list)
        for rewrite in plan.rewrites:
            origin = rewrite.origin
            if origin and not rewrite.keep and self._needs_helper(rewrite, origin):
                groups[rewrite.violation.scope.named, origin.text].append(rewrite)
        for scope, given in sorted(groups, key=lambda key: key[0].definition.lineno):
            rewrites = groups[scope, given]
            nodes = [rewrite.anchor for rewrite in rewrites]
            is_optional = any(item.origin and item.origin.is_optional for item in rewrites)
            has_grid = Assumption.GRID_INITIALIZED in self.assumed or not is_optional
            call = placement.reusable(scope, given, nodes, plan.helpers)
            outcome = call or placement.place(scope, given, nodes, None if has_grid else raising)
            if isinstance(outcome, HelperCall):
                plan.serve(rewrites, outcome)
            elif sum(item.violation.rule.is_read for item in rewrites) > 1:
                for rewrite in rewrites:
                    plan.leave(rewrite, outcome)
            else:
                for rewrite in rewrites:
                    rewrite.keep = outcome

    def _needs_helper(self, rewrite: Rewrite, origin: CollectionOrigin) -> bool:
        if origin.is_optional or origin.is_resolved_in(rewrite.violation.scope):
            return bool(rewrite.fix.fields)
        is_filled_in = origin.fallback is not None and origin.fallback.is_helper
        return not is_filled_in and self._is_backported(rewrite.fix)

    def _is_backported(self, fix: Fix) -> bool:
        """Only the helper fills in the fields that older releases lack."""
        backported = [field for field in fix.fields if field in BACKPORTED_FIELDS]
        return not all(map(self.codebase.releases.all_have, backported))

    def _limit_conditionals(self, plan: FunctionPlan) -> None:
        kept = [rewrite for rewrite in plan.rewrites if rewrite.keep]
        are_few = sum(not item.violation.is_guarded_by_collection for item in kept) <= MAX_KEPT
        for rewrite in kept:
            assert rewrite.keep
            can_keep = rewrite.fix.allows_conditional and not self._is_backported(rewrite.fix)
            if not (are_few and can_keep and _reads_well_as_conditional(rewrite)):
                plan.leave(rewrite, rewrite.keep)

    def _blocker(self, function: Scope, plan: FunctionPlan, is_concerned: bool) -> Blocker | None:
        """A function must not obey its collection on one line and the globals on the next."""
        found = []
        for site, reason in plan.left.items():
            if site.is_guarded_by_collection or lifecycle.is_under_binding(site.scope, site.node):
                continue
            if is_concerned or reason is reasons.SHARED_CODE:
                found.append(Blocker(reason, site.module, site.place[0]))
        if is_concerned and (hidden := self._swallowing(function, plan)):
            found.append(Blocker(hidden, function.module, function.definition.lineno, function))
        return min(found, key=lambda item: bool(item.reason.assumption), default=None)

    def _swallowing(self, function: Scope, plan: FunctionPlan) -> Reason | None:
        """A new parameter takes the collection out of ``**kwargs``, so it must go on by name."""
        if function not in self.sites.takers or optional_collection(function):
            return None
        edits = [edit for rewrite in plan.rewrites for edit in rewrite.fix.edits]
        served = {e.node for e in edits if isinstance(e, AddArgument) and e.name == PARAMETER}
        for invocation in self.codebase.signatures.forwarding(function):
            call = invocation.call
            is_passed = call is None or call in served or keyword(call, PARAMETER)
            callee = invocation.callee
            if not is_passed and (optional_collection(callee) or callee in self.sites.takers):
                return dataclasses.replace(reasons.FORWARDED_KWARGS, assumption=None)
        return None


def _reads_well_as_conditional(rewrite: Rewrite) -> bool:
    """Only as a whole value or argument: never within another expression or another fallback."""
    site = rewrite.violation
    if site.guarded:
        return False
    if not (site.rule.is_read and rewrite.fix.fields):
        return True
    parent = site.module.parent(site.node)
    return isinstance(parent, ast.Assign | ast.AnnAssign | ast.Return | ast.keyword | ast.Call)


def _is_in_fragile_string(site: Violation) -> bool:
    module, node = site.module, site.node
    for parent in module.parents(node, module.statement(node)):
        if isinstance(parent, ast.FormattedValue):
            # Python 3.11 misplaces some nodes in f-strings. ``{x=}`` prints its own source.
            text, name = module.text(node), last_name(site.reference.node)
            is_placed = text.endswith(")") and text.partition("(")[0].endswith(name)
            after = module.slice(module.end(parent.value), module.end(parent.value) + 8)
            return not is_placed or after.lstrip(" )").startswith("=")
    return False
