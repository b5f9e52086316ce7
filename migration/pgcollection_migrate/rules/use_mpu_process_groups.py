from __future__ import annotations

import ast

from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.fallbacks import ANY_FIELD
from pgcollection_migrate.analysis.project import COLLECTION, SHIM
from pgcollection_migrate.edits import Fix, Replace
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.base import MigrationRule, Reference, Violation

_AS_FALLBACK = Reason(
    "fallback",
    "it gives a whole collection, so it serves as the fallback itself",
    "take the collection from the caller",
    allows_conditional=True,
)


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
        if isinstance(violation.module.parent(call), ast.Return):
            return reasons.BUILDS_COLLECTION
        edit = Replace(call, f"$given or {violation.module.text(call)}")
        return Fix((edit,), hazards=(_AS_FALLBACK,), needs=(ANY_FIELD,))
