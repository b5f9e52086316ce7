from __future__ import annotations

import ast

from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.configs import VIRTUAL_ACCESSOR, VIRTUAL_SIZE, config_at_hand
from pgcollection_migrate.edits import Fix, Replace
from pgcollection_migrate.reasons import Assumption, Reason
from pgcollection_migrate.rules import _accessors
from pgcollection_migrate.rules.base import MigrationRule, Reference, Violation
from pgcollection_migrate.syntax.nodes import is_load, last_name

_CONFIG_AT_HAND = Reason(
    "config-at-hand",
    "the config at hand may differ from the global grid",
    f"use its `{VIRTUAL_SIZE}`",
    Assumption.MATCHING_CONFIG,
)


class StateWithoutField(MigrationRule):
    """The global grid is asked for something that no field of a collection holds.

    For virtual pipeline stages, use `config.virtual_pipeline_model_parallel_size` and pass
    `vp_stage` down. The Gloo groups and the tensor-and-data group are in the extras that
    `build_process_group_collection` returns.
    """

    code = "PG007"
    name = "global-state-without-field"

    def check(self, reference: Reference) -> Violation | None:
        is_read = reference.call and _accessors.is_getter(reference.member)
        if is_read and not _accessors.field_of(reference):
            return Violation(self, reference, reference.member)
        return None

    def fix(self, violation: Violation) -> Fix | Reason:
        if "virtual" not in violation.name:
            return reasons.NO_FIELD
        asks_size = violation.name == VIRTUAL_ACCESSOR
        if not asks_size or violation.guards or _sets_or_checks_config(violation):
            return reasons.VIRTUAL_STAGE
        config = config_at_hand(self.codebase.hierarchy, violation.scope)
        if config is None:
            return reasons.VIRTUAL_STAGE
        return Fix(
            (Replace(violation.node, f"{config}.{VIRTUAL_SIZE}"),), hazards=(_CONFIG_AT_HAND,)
        )

    def advice(self, violation: Violation) -> str:
        return "no field holds this, so pass the value in"


def _sets_or_checks_config(violation: Violation) -> bool:
    nodes = ast.walk(violation.module.statement(violation.node))
    if any(VIRTUAL_SIZE in (last_name(node), getattr(node, "arg", "")) for node in nodes):
        return True
    return not all(map(is_load, violation.scope.outermost.spelt(VIRTUAL_SIZE)))
