"""What becomes of one read. ``check`` and ``fix`` both ask here."""

from __future__ import annotations

import ast
import dataclasses
import re

from pgcollection.accessors import ASSERTED_OPTIONAL_FIELDS, BACKPORTED_FIELDS, Reads
from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.project import RESOLVE, External
from pgcollection_migrate.analysis.reads import Finder, Read
from pgcollection_migrate.analysis.rules import Rule
from pgcollection_migrate.planning import lifecycle
from pgcollection_migrate.planning.configs import config_at_hand
from pgcollection_migrate.planning.fallbacks import ANY_FIELD, Fallback, Fallbacks
from pgcollection_migrate.planning.groups import group_at_hand
from pgcollection_migrate.planning.reasons import Reason
from pgcollection_migrate.planning.signatures import PARAMETER
from pgcollection_migrate.planning.supplies import Supplies, Supply
from pgcollection_migrate.planning.translate import VIRTUAL_SIZE, OnConfig, Translation, translate
from pgcollection_migrate.planning.traps import Traps
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import dotted, last_name
from pgcollection_migrate.syntax.scopes import Module, Scope
from pgcollection_migrate.syntax.source import Placed


@dataclasses.dataclass(frozen=True, eq=False)
class UseGroup:
    """Ask a group, or a config, that is at hand."""

    read: Read
    translation: Translation
    group: str


@dataclasses.dataclass(frozen=True, eq=False)
class UseCollection:
    """Ask the collection. With ``keep``, the accessor still answers when there is none."""

    read: Read
    translation: Translation
    supply: Supply
    keep: Reason | None

    @property
    def tests_field(self) -> bool:
        """Whether the accessor answers also for a collection that lacks the field."""
        doubts = (Reason.PARTIAL_COLLECTION, Reason.FALLBACK_LACKS_IT)
        return self.keep is not None and (self.keep in doubts or not self.supply.is_raw)


@dataclasses.dataclass(frozen=True, eq=False)
class ReplaceShim:
    """Turn ``use_mpu_process_groups`` into the helper or, failing that, into a fallback."""

    read: Read
    fallback: Fallback
    supply: Supply
    #: The idiom around the call, where the helper replaces it too and so checks what is given.
    idiom: Placed | None = None


#: Fields that a good collection may lack or hold as None.
_NOT_TESTABLE = frozenset({*BACKPORTED_FIELDS, *ASSERTED_OPTIONAL_FIELDS})

Fix = UseGroup | UseCollection | ReplaceShim


class Decider:
    def __init__(self, finder: Finder, editable: set[Module], *, unsafe: bool) -> None:
        self.finder = finder
        self.project = finder.project
        self.editable = editable
        self.unsafe = unsafe
        self.hierarchy = Hierarchy(self.project)
        self.traps = Traps(finder)
        self.fallbacks = Fallbacks(
            finder,
            lambda read: unsafe or self.traps.has_grid(read),
            is_mocked=not unsafe and self.traps.shim_is_mocked,
        )
        self.supplies = Supplies(self.hierarchy, self.fallbacks)

    def stops(self, reason: Reason | None) -> Reason | None:
        """The reason, unless it is an assumption that the user has agreed to."""
        return None if reason and reason.assumption and self.unsafe else reason

    def decide(self, read: Read) -> Fix | Reason:
        if read.rule is Rule.FALLBACK:
            return Reason.FALLBACK
        if read.call and _is_in_fragile_string(read, read.call):
            return Reason.F_STRING
        if read.call and read.rule is Rule.SHIM:
            return self._shim(read)
        if read.call and read.accessor == "get_virtual_pipeline_model_parallel_world_size":
            return self._virtual_size(read)
        translation = translate(read)
        if isinstance(translation, Reason):
            return translation
        if _is_compared_with_a_group(read):
            return Reason.MEANS_THE_GLOBALS
        group = group_at_hand(self.finder, self.hierarchy, read)
        if group and not self._first(self.traps.bypassed(read, translation)):
            return UseGroup(read, translation, group)
        supply = self.supply(read.scope, read.node)
        if isinstance(supply, Reason):
            return supply
        return self._from_collection(read, translation, supply)

    def supply(self, scope: Scope, node: ast.expr) -> Supply | Reason:
        if lifecycle.is_under_binding(scope, node):
            return Reason.MEANS_THE_GLOBALS
        supply = self.supplies.at(scope, node)
        if isinstance(supply, Reason):
            return supply
        changed = [supply.holder if supply.is_new else None, supply.store and supply.store.holder]
        if any(holder and holder.module not in self.editable for holder in changed):
            return Reason.NOT_IN_PATHS
        if scope.lookup(RESOLVE) and not isinstance(self.project.named(scope, RESOLVE), External):
            return Reason.NAME_TAKEN
        return self.stops(supply.assumption) or supply

    def doubt(self, supply: Supply, field: str, scope: Scope) -> Reason | None:
        """Why a collection that comes from this supply may lack the field."""
        if not all(self._can_supply(fallback, field) for fallback in supply.fallbacks):
            return Reason.FALLBACK_LACKS_IT
        if supply.is_new and not supply.is_foreign and not _swallows_kwargs(supply.holder):
            return None
        if supply.is_foreign or self.fallbacks.may_lack(field, supply.fallbacks):
            spelt = rf"\b{re.escape(supply.text)}\.{re.escape(field)}\b"
            relied_on = supply.is_raw and re.search(spelt, scope.outermost.text)
            return None if relied_on else self.stops(Reason.PARTIAL_COLLECTION)
        return None

    def _can_supply(self, fallback: Fallback, field: str) -> bool:
        if fallback.read.module in self.editable:
            return fallback.can_supply(field)
        return fallback.listing is None or field in (fallback.fields or ())

    def _first(self, reasons: list[Reason]) -> Reason | None:
        return next(filter(None, map(self.stops, reasons)), None)

    def _from_collection(
        self, read: Read, translation: Translation, supply: Supply
    ) -> Fix | Reason:
        statement = read.module.statement(read.node)
        targets = [dotted(target) for target in getattr(statement, "targets", [])]
        if any(f"{target}.".startswith(f"{supply.text}.") for target in targets):
            return Reason.BUILDS_COLLECTION
        doubt = self.doubt(supply, translation.field, read.scope)
        keep = doubt or self._first(self.traps.of(read, translation))
        if read.guards and (keep or not _is_guarded_by_argument(read, supply)):
            return Reason.FALLBACK
        # Where a collection is there even if nothing was passed, only its fields can be tested.
        if not supply.is_raw and (bypassed := self._first(self.traps.bypassed(read, translation))):
            return bypassed
        is_local = supply.assumption is Reason.LOCAL_COLLECTION
        untestable = translation.field in _NOT_TESTABLE and (doubt or not supply.is_raw)
        if keep and (untestable or is_local):
            return keep
        return UseCollection(read, translation, supply, keep)

    def _virtual_size(self, read: Read) -> Fix | Reason:
        config = config_at_hand(self.hierarchy, read)
        if config is None or read.guards:
            return Reason.VIRTUAL_STAGE
        if lifecycle.is_under_binding(read.scope, read.node):
            return Reason.MEANS_THE_GLOBALS
        fix = UseGroup(read, OnConfig(Reads.OTHER, VIRTUAL_SIZE), config)
        return self.stops(Reason.CONFIG_AT_HAND) or fix

    def _shim(self, read: Read) -> Fix | Reason:
        fallback = self.fallbacks.of(read.module)[read]
        supply = self.supply(read.scope, read.node)
        if isinstance(supply, Reason):
            return supply
        if read.guards:
            own = [dotted(guard) for guard in read.guards] == [supply.text]
            if not own or not fallback.can_be_helper:
                return Reason.FALLBACK
            doubts = (self.doubt(supply, name, read.scope) for name in needs(fallback))
            return ReplaceShim(read, fallback, supply, None if any(doubts) else fallback.idiom)
        if (
            isinstance(read.module.parent(fallback.call), ast.Return)
            and PARAMETER in read.scope.name
        ):
            return Reason.BUILDS_COLLECTION  # Such as ``get_pg_collection(model)``.
        if fallback not in supply.fallbacks:
            doubts = (self.doubt(supply, name, read.scope) for name in needs(fallback))
            if doubt := next(filter(None, doubts), None):
                return doubt
        elif not supply.is_new:
            return Reason.NAME_TAKEN  # It overwrites what the caller passed.
        return ReplaceShim(read, fallback, supply)


def needs(fallback: Fallback) -> list[str]:
    return fallback.fields or [ANY_FIELD]


def _is_guarded_by_argument(read: Read, supply: Supply) -> bool:
    """Other fallbacks stand behind a look-up of their own, which a second way would only blur."""
    names = [dotted(guard) for guard in read.guards]
    if names == [supply.text]:
        return True
    facts = flow.conditions(read.module, read.node, read.scope.outermost.node)
    if any(supply.text in read.module.text(test) for test, _ in facts):
        return False
    return all(read.scope.named.parameter(name) for name in names)


def _swallows_kwargs(holder: Scope | None) -> bool:
    """Callers may have been passing such a function a collection all along, to no effect."""
    kwargs = holder.function.args.kwarg if holder and holder.is_function else None
    return bool(holder and kwargs and not holder.module.uses(kwargs.arg, holder.node))


def _is_compared_with_a_group(read: Read) -> bool:
    """``assert pg_collection.tp is get_...()`` would become a tautology."""
    parent = read.module.parent(read.call or read.node)
    operands = [parent.left, *parent.comparators] if isinstance(parent, ast.Compare) else []
    own = rf"{PARAMETER}\.{read.field}\b|\b{read.field}_group(\.(size|rank)\(\))?$"
    return any(re.search(own, read.module.text(item)) for item in operands)


def _is_in_fragile_string(read: Read, call: ast.Call) -> bool:
    module = read.module
    for _, parent in module.ancestry(call, module.statement(call)):
        if isinstance(parent, ast.FormattedValue):
            # Python 3.11 misplaces some nodes in f-strings. ``{x=}`` prints its own source.
            text = module.text(call)
            placed = text.endswith(")") and text.partition("(")[0].endswith(last_name(read.node))
            after = module.slice(module.end(parent.value), module.end(parent.value) + 8)
            return not placed or after.lstrip(" )").startswith("=")
    return False
