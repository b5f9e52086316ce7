"""What becomes of the sites in one function, if nothing that it relies on is left."""

import ast
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.fallbacks import is_under_binding
from pgcollection_migrate.analysis.origins import Origin
from pgcollection_migrate.analysis.project import PARAMETER
from pgcollection_migrate.analysis.signatures import given_kwargs, optional_collection
from pgcollection_migrate.edits import Fix, InsertBefore
from pgcollection_migrate.planning.differences import differences
from pgcollection_migrate.planning.sites import Sites
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.scopes import Scope
from pgcollection_migrate.syntax.tree import keyword, last_name

#: More conditionals than this would bury a function. It waits for the assumption instead.
MAX_KEPT = 2
_Reads = Sequence[ast.expr | ast.stmt]


@dataclasses.dataclass(eq=False)
class Rewrite:
    site: Violation
    fix: Fix
    origin: Origin
    #: Why the old code must stay, in a conditional expression, for callers that pass nothing.
    keep: Reason | None = None

    @property
    def anchor(self) -> ast.expr | ast.stmt:
        """The first place that asks for a field."""
        return next(edit.node for edit in self.fix.edits if "$groups" in edit.text)


@dataclasses.dataclass(eq=False)
class HelperCall:
    """``variable = resolve_process_groups(given, ...)``, just above ``statement``."""

    scope: Scope
    given: str
    statement: ast.stmt
    #: Those that use the result. The others ask their origin directly.
    rewrites: list[Rewrite]


class FunctionPlan:
    def __init__(self, function: Scope, sites: Sites, assumed: frozenset[str]) -> None:
        self.function, self._sites, self._assumed = function, sites, assumed
        self._codebase = sites.codebase
        self.rewrites: list[Rewrite] = []
        self.helpers: list[HelperCall] = []
        self.left: dict[Violation, Reason] = {}

        own = sorted(sites.of[function].values(), key=lambda site: site.place)
        has_one = any(self._codebase.origins.has_collection(site.reference.node) for site in own)
        self._is_concerned = has_one or function in sites.in_need
        for site in own:
            if self._is_concerned or not sites.is_forwarding(site):
                outcome = self._decide(site)
                if isinstance(outcome, Reason):
                    self.left[site] = outcome
                else:
                    self.rewrites.append(outcome)
        self._place_helpers()
        kept = [rewrite for rewrite in self.rewrites if rewrite.keep]
        if sum(not rewrite.site.is_guarded_by_collection for rewrite in kept) <= MAX_KEPT:
            kept = [rewrite for rewrite in kept if not _can_be_conditional(rewrite)]
        self._leave(kept)

    def blockers(self) -> Iterator[tuple[Reason, ast.expr]]:
        """A function must not obey its collection on one line and the globals on the next."""
        for site, reason in self.left.items():
            is_harmless = site.is_guarded_by_collection or is_under_binding(site.node)
            if not is_harmless and (self._is_concerned or reason is reasons.SHARED_CODE):
                yield reason, site.node
        takers = self._sites.takers
        is_new_taker = self.function in takers and not optional_collection(self.function)
        if not (is_new_taker and self._is_concerned):
            return
        # A new parameter takes the collection out of ``**kwargs``, so it must go on by name.
        edits = [edit for rewrite in self.rewrites for edit in rewrite.fix.edits]
        served = [edit.node for edit in edits if getattr(edit, "name", "") == PARAMETER]
        for call in given_kwargs(self.function):
            for callee in self._codebase.calls.callees(call):
                takes_it = optional_collection(callee) or callee in takers
                if takes_it and call not in served and not keyword(call, PARAMETER):
                    yield reasons.FORWARDED_KWARGS.unliftable, call

    def _decide(self, site: Violation) -> Rewrite | Reason:
        """What can be done about one site, whatever the others in its function need."""
        fix = self._sites.fix(site)
        if isinstance(fix, Reason):
            return fix
        if _is_in_fragile_string(site):
            return reasons.F_STRING
        if not (fix.fields or fix.hands_on):
            return self._objection(*fix.hazards) or Rewrite(site, fix, Origin(""))
        origin = self._codebase.origins.at(site.reference.node)
        if isinstance(origin, Reason):
            return origin
        if origin.is_borrowed and origin.holder not in self._sites.storing:
            return reasons.INHERITS_INIT
        if origin.needs_parameter and origin.holder:
            uses = self._sites.callers(origin.holder)
            if not all(map(self._sites.call_rule.can_be_given_one, uses)):
                return reasons.CALLBACK
        reason = self._objection(origin.doubt, *fix.hazards, *differences(site, fix, origin))
        if reason and not (reason.allows_conditional and origin.is_optional):
            return reason
        return Rewrite(site, fix, origin, reason) if self._is_concerned else reasons.FALLBACK

    def _objection(self, *candidates: Reason | None) -> Reason | None:
        """Of the reasons that no granted assumption lifts, the one that is hardest to get round."""
        standing = [item for item in candidates if item and item.assumption not in self._assumed]
        return min(standing, key=lambda r: (r.allows_conditional, bool(r.assumption)), default=None)

    def _place_helpers(self) -> None:
        """Each scope calls the helper once. Where it cannot, a lone read keeps its accessor."""
        # The helper raises without a grid, so it may stand only where the old code did too.
        raising: set[ast.stmt] = set()
        users: dict[tuple[Scope, str], list[Rewrite]] = defaultdict(list)
        for rewrite in self.rewrites:
            fix, origin = rewrite.fix, rewrite.origin
            if fix.fields and fix.needs_grid and flow.always_runs(rewrite.anchor):
                raising.add(tree.statement(rewrite.anchor))
            needs_helper = origin.is_optional or self._codebase.releases.lack_some(fix.fields)
            if fix.fields and needs_helper and not rewrite.keep:
                users[rewrite.site.scope.named, origin.text].append(rewrite)
        for (scope, given), rewrites in users.items():
            statement = _place(scope, [rewrite.anchor for rewrite in rewrites])
            is_optional = any(rewrite.origin.is_optional for rewrite in rewrites)
            has_grid = reasons.EARLY_ANSWER.assumption in self._assumed or not is_optional
            pauses = set(map(tree.statement, scope.pauses))
            if statement and (has_grid or flow.always_reaches(statement, raising, pauses)):
                self.helpers.append(HelperCall(scope, given, statement, rewrites))
                continue
            reason = reasons.EARLY_ANSWER if statement else reasons.EARLY_ANSWER.unliftable
            for rewrite in rewrites:
                rewrite.keep = reason
            if sum(rewrite.site.rule.is_read for rewrite in rewrites) > 1:
                self._leave(rewrites)

    def _leave(self, kept: list[Rewrite]) -> None:
        for rewrite in kept:
            assert rewrite.keep
            self.rewrites.remove(rewrite)
            self.left[rewrite.site] = rewrite.keep


def _place(function: Scope, reads: _Reads) -> ast.stmt | None:
    """The latest statement before all the reads. None if the grid may change before one runs."""
    if any(flow.is_deferred(read, function.node) for read in reads):
        return None
    statement = flow.head(reads[0])
    while not all(flow.leads_to(statement, read) for read in reads):
        statement = flow.head(tree.parent(statement))
    for loop in flow.loops(statement, function.node):  # There it would run on each turn.
        if _is_unbroken(function, loop, reads):
            statement = loop
    return statement if _is_unbroken(function, statement, reads) else None


def _is_unbroken(function: Scope, statement: ast.stmt, reads: _Reads) -> bool:
    """Whether no other code runs between the statement's start and any run of a read."""
    since, until = tree.start(statement), max(map(tree.start, reads))
    for read in reads:  # In a loop that began since, a later line runs before the next turn.
        for loop in flow.loops(read, function.node):
            if tree.start(loop) >= since:
                until = max(until, tree.end(loop))
    return not any(since < tree.end(pause) <= until for pause in function.pauses)


def _can_be_conditional(rewrite: Rewrite) -> bool:
    """Only as a whole value or argument: never within another expression or another fallback."""
    site, fix = rewrite.site, rewrite.fix
    needs_helper = site.rule.codebase.releases.lack_some(fix.fields)
    if needs_helper or site.guarded or InsertBefore in map(type, fix.edits):
        return False
    whole = ast.Assign | ast.AnnAssign | ast.Return | ast.keyword | ast.Call
    return not (site.rule.is_read and fix.fields) or isinstance(tree.parent(site.node), whole)


def _is_in_fragile_string(site: Violation) -> bool:
    """Python 3.11 misplaces some nodes in f-strings, and ``{x=}`` prints its own source."""
    module, node = site.module, site.node
    for parent in tree.parents(node, tree.statement(node)):
        if isinstance(parent, ast.FormattedValue):
            text, name = module.text(node), last_name(site.reference.node)
            is_placed = text.endswith(")") and text.partition("(")[0].endswith(name)
            rest = module.data[module.end(parent.value) :]
            return not is_placed or rest.lstrip(b" )").startswith(b"=")
    return False
