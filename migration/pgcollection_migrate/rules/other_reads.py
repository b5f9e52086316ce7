"""Reads of the global grid that are no call of an accessor."""

import ast
import re

from pgcollection.accessors import GROUP_GLOBALS, RANKS_GLOBALS, STATE_GLOBALS
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.project import COLLECTION, RESOLVE, SHIM, STATE
from pgcollection_migrate.edits import Fix, Replace
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.accessors import field_of, is_getter
from pgcollection_migrate.rules.base import MigrationRule, Reference, Violation
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.tree import called_name, last_name

_GLOBALS = {**GROUP_GLOBALS, **RANKS_GLOBALS, **STATE_GLOBALS}
_GLOBAL_OF_ANOTHER_RELEASE = re.compile(r"_[A-Z_]*(GROUP|RANK|SIZE)[A-Z_]*")
#: Calls that take the module to look at it or to patch it, and not to read the grid.
_INSPECTORS = re.compile(r"[a-z]*attr|dir|isinstance|object|multiple|print|reload|getmembers|id")


class UseMpuProcessGroups(MigrationRule):
    """`ProcessGroupCollection.use_mpu_process_groups()` gives a collection, but of the global grid.
    Take the collection from the caller, and keep this for those that pass none.

        - pg_collection = ProcessGroupCollection.use_mpu_process_groups(["tp"])
        + pg_collection = pg_collection or ProcessGroupCollection.use_mpu_process_groups(["tp"])
    """

    code = "PG004"
    name = "use-mpu-process-groups"
    gives_group = True
    words = (SHIM,)

    def check(self, reference: Reference) -> Violation | None:
        is_shim = reference.target == f"{COLLECTION}.{SHIM}"
        return Violation(self, reference, SHIM) if is_shim else None

    def fix(self, violation: Violation) -> Fix | Reason:
        call = violation.reference.call
        if call is None:
            return reasons.NOT_CALLED
        if violation.is_guarded_by_collection:
            return reasons.FALLBACK
        if isinstance(tree.parent(call), ast.Return):
            return reasons.BUILDS_COLLECTION
        edit = Replace(call, f"$given or {violation.module.text(call)}")
        return Fix([edit], hazards=[reasons.FALLBACK])


class PrivateGlobal(MigrationRule):
    """A private global of `parallel_state` is read or written. These change between releases.
    To read one, use the collection's field. To run code on another grid, replace the writes with

        with pgcollection.use_process_groups(pg_collection):
            ...
    """

    code = "PG005"
    name = "private-global"
    words = _GLOBALS
    reason = reasons.PRIVATE_GLOBAL

    def check(self, reference: Reference) -> Violation | None:
        name = reference.member
        if name in _GLOBALS or _GLOBAL_OF_ANOTHER_RELEASE.fullmatch(name):
            return Violation(self, reference, name, _GLOBALS.get(name))
        return None


class IndirectAccess(MigrationRule):
    """An accessor or the whole module is used as a value, or reached through `getattr`, so the read
    happens somewhere else. Hand over the group, or a function of the collection.

        - register(parallel_state.get_data_parallel_group)
        + register(lambda: pg_collection.dp)
    """

    code = "PG006"
    name = "indirect-access"
    words = ("parallel_state", "mpu")
    reason = reasons.NOT_CALLED

    def check(self, reference: Reference) -> Violation | None:
        node = reference.node
        if reference.target == STATE:
            taker = tree.call_taking(node)
            is_handed_over = taker and not _INSPECTORS.fullmatch(called_name(taker))
            if is_handed_over or last_name(tree.parent(node)) == "__dict__":
                return Violation(self, reference, "parallel_state")
        if reference.member == "?":  # a computed name
            return Violation(self, reference, called_name(node))
        if not reference.call and is_getter(reference.member):
            return Violation(self, reference, reference.member, field_of(reference))
        return None


class HelperFallback(MigrationRule):
    """`resolve_process_groups` reads the global grid when it is given None. That is the right state
    while callers migrate, so it is guarded and fails only under `--strict`. Once every caller
    passes a collection, use `require_process_groups`.
    """

    code = "PG008"
    name = "fallback"
    text = "`{name}` falls back to the global grid; use `require_process_groups`"
    is_guarded = True
    words = (RESOLVE,)
    reason = reasons.FALLBACK

    def check(self, reference: Reference) -> Violation | None:
        package, _, name = reference.target.rpartition(".")
        if reference.call and name == RESOLVE and package.startswith(("pgcollection", "megatron")):
            return Violation(self, reference, RESOLVE)
        return None
