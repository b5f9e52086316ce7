"""The plan for a whole project: each read's fix, and the argument threaded through the callers."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import re
from collections import defaultdict

from pgcollection_migrate.analysis.reads import Read
from pgcollection_migrate.planning import arguments, autograd, lifecycle
from pgcollection_migrate.planning.callers import Callers, Use
from pgcollection_migrate.planning.decide import Decider, Fix, ReplaceShim, UseGroup, needs
from pgcollection_migrate.planning.fallbacks import ANY_FIELD, Fallback
from pgcollection_migrate.planning.gates import Gate, find_gates
from pgcollection_migrate.planning.reasons import Reason
from pgcollection_migrate.planning.signatures import PARAMETER, collection_parameter
from pgcollection_migrate.planning.supplies import Store, Supply
from pgcollection_migrate.syntax.nodes import called_name, dotted, is_none
from pgcollection_migrate.syntax.scopes import Scope

MAX_CALLERS = 200
_DEFINITION = re.compile(rb"(?:def|class) (\w+)")
#: Among the fields that a function needs: it keeps the collection, or treats None differently.
_MINDS_NONE = "None"


@dataclasses.dataclass(frozen=True)
class Pass:
    """A call that hands on the supply. ``argument`` is the text to add, if it does not yet."""

    use: Use
    supply: Supply
    argument: str | None


class Plan:
    def __init__(self, decider: Decider) -> None:
        self.decider = decider
        self.fixes: list[Fix] = []
        self.passes: list[Pass] = []
        self.left: dict[Read, Reason] = {}
        self.left_calls: dict[Use, Reason] = {}
        #: The functions that gain the parameter, and the classes that gain an ``__init__``.
        self.gaining: set[Scope] = set()
        self.stores: list[Store] = []
        #: The fields that each existing fallback must now hold as well.
        self.widened: dict[Fallback, set[str]] = defaultdict(set)
        #: The reads that keep their accessor because the rewrite found no place for the helper.
        self.unplaced: set[Fix] = set()
        self._callers = Callers(decider.hierarchy)
        self._needs: dict[Scope, set[str]] = {}
        #: For each function, the sets of its arguments that make a read needless when passed.
        self._guards: dict[Scope, list[set[str]]] = defaultdict(list)

        for module in sorted(decider.editable, key=lambda module: module.path):
            for read in decider.finder.reported(module):
                self._add(read, decider.decide(read))
        self._thread()
        self._reach_down()
        self._spread_needs()
        self._settle()
        self.gates = self._find_gates()

    def _add(self, read: Read, fix: Fix | Reason) -> None:
        if isinstance(fix, Reason):
            self.left[read] = fix
            return
        self.fixes.append(fix)
        if isinstance(fix, UseGroup):
            return
        if isinstance(fix, ReplaceShim):
            fields, kept = set(needs(fix.fallback)), not fix.fallback.can_be_helper
        else:
            fields, kept = {fix.translation.field}, fix.keep is not None
        self._take(fix.supply, {dotted(guard) for guard in read.guards})
        self._need(fix.supply, fields | ({_MINDS_NONE} if kept else set()))
        if not kept:
            self._widen(fix.supply, fields)

    def _take(self, supply: Supply, guards: set[str]) -> None:
        if supply.store and supply.store not in self.stores:
            self.stores.append(supply.store)
        if supply.holder:
            self._needs.setdefault(supply.holder, set())
            self._guards[supply.holder].append(guards)
            if supply.is_new:
                self.gaining.add(supply.holder)

    def _need(self, supply: Supply, fields: set[str]) -> bool:
        """Record what is asked of a supply. Tell whether its holder now needs more."""
        holder = supply.holder
        if holder is None:
            return False
        known = self._needs.setdefault(holder, set())
        added = fields - known
        if "." in supply.text or "(" in supply.text:
            added |= {_MINDS_NONE} - known
        if not supply.is_new and _hands_on(holder):
            added |= {ANY_FIELD, _MINDS_NONE} - known
        known |= added
        return bool(added)

    def _widen(self, supply: Supply, fields: set[str]) -> None:
        for fallback in supply.fallbacks:
            self.widened[fallback] |= fields - {ANY_FIELD, _MINDS_NONE}

    def _thread(self) -> None:
        """Follow callers upwards. A call is tried again whenever more functions take part."""
        searched: set[Scope] = set()
        waiting: list[Use] = []
        while True:
            for holder in [holder for holder in self._needs if holder not in searched]:
                searched.add(holder)
                waiting += self._uses(holder)
            outcomes = {use: self._pass(use) for use in waiting}
            passes = [outcome for outcome in outcomes.values() if isinstance(outcome, Pass)]
            if not passes:
                self.left_calls |= {
                    u: why for u, why in outcomes.items() if isinstance(why, Reason)
                }
                return
            waiting = [use for use, outcome in outcomes.items() if not isinstance(outcome, Pass)]
            self.passes += passes
            for item in passes:
                if item.argument:
                    self._take(item.supply, set())

    def _reach_down(self) -> None:
        """A function that gains the collection also hands it to those that already take one."""
        scopes = [item.use.scope for item in self.passes if item.supply.is_new]
        scopes += [fix.read.scope for fix in self.fixes if not isinstance(fix, UseGroup)]
        takers = {
            match[1].decode()
            for module in self.decider.project.mentioning(PARAMETER.encode())
            for match in _DEFINITION.finditer(module.data)
        }
        for function in dict.fromkeys(scope.outermost for scope in scopes):
            for call in function.calls:
                use = called_name(call) in takers and self._callers.at(function.module, call)
                if not use or use.callee in self._needs or not collection_parameter(use.callee):
                    continue
                self._guards[use.callee] = [set()]
                outcome = self._pass(use)
                if isinstance(outcome, Pass) and outcome.argument and outcome.supply.is_new:
                    self.passes.append(outcome)
                    self._take(outcome.supply, set())

    def _uses(self, holder: Scope) -> list[Use]:
        if holder.is_function and lifecycle.sets_up_grid(holder):
            return []  # Its callers have no collection yet.
        uses = list(itertools.islice(self._callers.of(holder), MAX_CALLERS + 1))
        if len(uses) > MAX_CALLERS:
            self.left_calls[uses[0]] = Reason.MANY_CALLERS
            return []
        return uses

    def _pass(self, use: Use) -> Pass | Reason | None:
        """None where the call needs no change and no remark."""
        decider, callee = self.decider, use.callee
        supply = decider.supply(use.scope, use.node)
        if use.call is None:
            return None if lifecycle.holds_tests(use.scope.module) else Reason.CALLBACK
        name = (callee.is_function and collection_parameter(callee)) or PARAMETER
        if given := arguments.passed_for(use, name):
            own = isinstance(supply, Supply) and dotted(given) == supply.text
            return Pass(use, supply, None) if own and isinstance(supply, Supply) else None
        if lifecycle.holds_tests(use.scope.module) or self._passes_groups(use):
            return None
        if use.scope.module not in decider.editable:
            return Reason.NOT_IN_PATHS
        if Reason.SETS_UP_GRID in (supply, getattr(supply, "assumption", None)):
            return Reason.ENTRY_POINT
        if isinstance(supply, Reason):
            return supply
        if refusal := self._refusal(use):
            return refusal
        if arguments.forwards_own_kwargs(use) and supply.holder is None:
            return None
        argument = self._new_argument(use, use.call, name, supply)
        return Pass(use, supply, argument) if argument else Reason.CALL_FORM

    def _refusal(self, use: Use) -> Reason | None:
        """Why what really answers the call may turn the argument away."""
        decider = self.decider
        if not all(rival and self._accepts(rival) for rival in use.rivals):
            return Reason.OVERRIDE_LACKS_IT
        named = decider.project.resolve(use.scope.module, use.node)
        if any(
            isinstance(item, Scope) and self._callers.is_replaced(item)
            for item in (use.callee, named)
        ):
            return Reason.REPLACED
        if isinstance(named, Scope) and decider.supplies.signatures.is_obscured(named):
            return decider.stops(Reason.DECORATOR)
        return decider.stops(Reason.PUBLIC_METHOD) if use.is_overridable else None

    def _accepts(self, function: Scope) -> bool:
        return function in self.gaining or bool(function.parameter(PARAMETER))

    def _passes_groups(self, use: Use) -> bool:
        """Whether the call already passes every group that the callee would fall back for."""
        return all(
            names
            and all((item := arguments.passed_for(use, n)) and not is_none(item) for n in names)
            for names in self._guards[use.callee]
        )

    def _new_argument(self, use: Use, call: ast.Call, name: str, supply: Supply) -> str | None:
        if autograd.is_autograd_method(self.decider.hierarchy, use.callee):
            return arguments.by_position(use, call, name, supply)
        return arguments.by_keyword(use, call, name, supply, is_new=use.callee in self.gaining)

    def _find_gates(self) -> list[Gate]:
        supplied = [fix for fix in self.fixes if not isinstance(fix, UseGroup)]
        reads = [
            fix.read for fix in supplied if isinstance(fix, ReplaceShim) or not fix.tests_field
        ]
        changed = [(read.scope, read.node) for read in reads if not read.guards]
        changed += [(item.use.scope, item.use.node) for item in self.passes if item.argument]
        left = [(read.scope, read.node) for read in self.left if not read.guarded]
        left += [(use.scope, use.node) for use in self.left_calls]
        return find_gates(self.decider, changed, left)

    def _needed_by(self, use: Use) -> set[str]:
        """Whatever the callee needs, or any override that may answer in its place."""
        callees = filter(None, [use.callee, *use.rivals])
        return set().union(*(self._needs.get(item, {ANY_FIELD, _MINDS_NONE}) for item in callees))

    def _spread_needs(self) -> None:
        while sum(self._need(item.supply, self._needed_by(item.use)) for item in self.passes):
            pass

    def _settle(self) -> None:
        """A collection that exists today is handed on only if it suits the callee."""
        for item in list(self.passes):
            needed = self._needed_by(item.use)
            fields = sorted(needed - {_MINDS_NONE})
            doubts = [self.decider.doubt(item.supply, name, item.use.scope) for name in fields]
            if _MINDS_NONE in needed and not item.supply.is_raw:
                doubts.append(self.decider.stops(Reason.KEPT_BY_CALLEE))
            doubt = next(filter(None, doubts), None)
            if doubt and item.argument:
                self.passes.remove(item)
                self.left_calls[item.use] = doubt
            elif not doubt or self.decider.unsafe:
                self._widen(item.supply, needed)


def _hands_on(function: Scope) -> bool:
    """Whether a function does more with its existing parameter than to read fields."""
    module, name = function.module, collection_parameter(function) or PARAMETER
    for use in module.uses(name, function.node):
        parent = module.parent(use)
        call = module.parent(parent) if isinstance(parent, ast.keyword) else parent
        if isinstance(call, ast.Call) and "attr" not in dotted(call.func):
            if not dotted(call.func).endswith("_process_groups"):
                return True
        elif isinstance(parent, ast.Assign | ast.Return) and parent.value is use:
            return True
    return False
