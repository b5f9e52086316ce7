from __future__ import annotations

import ast

from pgcollection.accessors import ACCESSORS, STAGE_PREDICATES, Reads
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.configs import VIRTUAL_ACCESSOR, VIRTUAL_SIZE, config_at_hand
from pgcollection_migrate.edits import Fix
from pgcollection_migrate.reasons import Assumption, Reason
from pgcollection_migrate.rules._accessors import AccessorRule, named_arguments
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax.nodes import called_name, dotted, is_load

_LOOP = Reason(
    "virtual-stage",
    "the loop may not run over the global grid's number of virtual stages",
    "compare the stage with the loop's bound",
    Assumption.MATCHING_CONFIG,
    allows_conditional=True,
)


class GlobalStagePredicate(AccessorRule):
    """The global grid is asked whether this rank holds the first stage, the last, or an embedding.

        - if parallel_state.is_pipeline_first_stage():
        + if is_pp_first_stage(pg_collection.pp):

    With `ignore_virtual=False` the answer also depends on the number of virtual stages. In a loop
    over them, as in a `get_model`, that is the loop's bound:

          for i in range(vp_size):
        -     last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=i)
        +     last = is_pp_last_stage(pg_collection.pp) and i == vp_size - 1
    """

    code = "PG003"
    name = "global-stage-predicate"
    words = STAGE_PREDICATES

    def fix(self, violation: Violation) -> Fix | Reason:
        outcome, reads = super().fix(violation), ACCESSORS[violation.name].reads
        if outcome is not reasons.VIRTUAL_STAGE or reads is Reads.IS_MEMBER:
            return outcome
        arguments = named_arguments(violation.name, violation.reference.call) or {}
        stage = dotted(arguments.get("vp_stage"))
        count = self._stage_count(violation, stage)
        if count is None or not isinstance(arguments["ignore_virtual"], ast.Constant):
            return outcome
        wanted = "0" if reads is Reads.IS_FIRST else f"{count} - 1"
        text = f"{self.expression(violation)} and {stage} == {wanted}"
        return self.replacement(violation, text, Fix((), hazards=(_LOOP,)))

    def _stage_count(self, violation: Violation, stage: str) -> str | None:
        """The ``count`` of a ``for stage in range(count)`` around the read."""
        module, function = violation.module, violation.scope.named
        for loop in module.parents(violation.node, function.node):
            if not isinstance(loop, ast.For) or not stage or dotted(loop.target) != stage:
                continue
            bounds = getattr(loop.iter, "args", [])
            if called_name(loop.iter) != "range" or len(bounds) != 1:
                return None
            inside = [node for statement in loop.body for node in ast.walk(statement)]
            assigned = {dotted(node) for node in inside if not is_load(node)} - {""}
            if assigned & {stage, dotted(bounds[0])}:
                return None
            if called_name(bounds[0]) != VIRTUAL_ACCESSOR:
                return dotted(bounds[0]) or None
            config = config_at_hand(self.codebase.hierarchy, violation.scope)
            return config and f"{config}.{VIRTUAL_SIZE}"
        return None
